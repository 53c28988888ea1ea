"""Sampling and the searches, written once for every model."""
