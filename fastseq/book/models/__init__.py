"""The models of the book's chapters."""
