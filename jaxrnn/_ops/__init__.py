"""Our JAX primitives, with their derivative and batching rules. Back ends lower them."""
