"""Text files, tokenizers, batches and metrics."""
