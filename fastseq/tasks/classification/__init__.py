"""Text classification with an encoder."""
