"""The primitive behind `jaxrnn.cells`, which runs one step or a derivative of it as one kernel."""
