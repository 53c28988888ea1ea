"""Conversion between text and token ids, including chat templates."""
