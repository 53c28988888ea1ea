"""Weights in files and on devices: our formats, published checkpoints, and moving to a GPU."""
