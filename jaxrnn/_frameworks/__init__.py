"""What the Flax NNX, Flax linen and Haiku modules share. Nothing here imports those libraries."""
