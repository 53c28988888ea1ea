"""Giving texts labels, with an encoder."""
