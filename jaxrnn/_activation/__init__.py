"""The implementations of `jaxrnn.activations`. Each module has a `forward` and a `backward`."""
