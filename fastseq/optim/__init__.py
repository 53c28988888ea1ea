"""Optimizers, learning rate schedules, and the processing of gradients before an update."""
