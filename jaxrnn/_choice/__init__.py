"""The one choice of back end, and the trials that inform it on a GPU."""
