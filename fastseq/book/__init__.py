"""Code that exists only for the book: its trainers and chapter utilities, with their printed output, and the runner."""
