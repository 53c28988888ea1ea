"""The layers that only the book's chapters use."""
