"""What every `Layer` can do with its parts and their weights. Each function also takes a layer in the book's style."""
