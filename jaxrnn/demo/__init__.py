"""A character language model: `python -m jaxrnn.demo`."""
