"""What exists only for the book: its trainer and its evaluation, with their printed output."""
