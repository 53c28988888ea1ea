"""Optimizers, and what happens to gradients before them."""
