"""Minibatches of tiles, the training loop, checkpoints and several processes."""
