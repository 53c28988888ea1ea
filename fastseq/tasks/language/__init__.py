"""Language models over raw text: their training, their folders, and writing with them."""
