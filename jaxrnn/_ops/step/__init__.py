"""One step of a cell, and each of its first two derivatives, as one pass over memory."""
