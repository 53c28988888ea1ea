"""Checkpoints in the layout of Hugging Face `transformers`, read without it."""
