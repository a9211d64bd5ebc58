"""The activations and their gradients, in plain JAX and as calls to a vendor's library."""
