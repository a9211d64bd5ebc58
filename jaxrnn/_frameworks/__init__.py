"""The code that the Flax NNX, Flax linen and Haiku modules share. It imports none of them."""
