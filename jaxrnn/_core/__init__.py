"""What every layer shares: weights, cells, argument checks, and the back-end protocol."""
