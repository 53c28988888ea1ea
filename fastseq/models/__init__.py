"""Layers composed into models. One file a family, which imports no other family."""
