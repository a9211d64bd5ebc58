"""An activation and its gradient: in plain JAX, and as a vendor library's calls."""
