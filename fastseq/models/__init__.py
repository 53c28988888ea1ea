"""Layers composed into models, and the files that hold their weights."""
