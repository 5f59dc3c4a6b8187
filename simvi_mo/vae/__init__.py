"""The variational autoencoder and its training, on arrays and tensors only."""
