"""The variational autoencoder, in torch alone."""
