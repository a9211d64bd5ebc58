"""The code behind `fuse` and `scan`, which gives each scan to whatever runs it fastest."""
