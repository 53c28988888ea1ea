"""Files: weight files, checkpoints in the layout of transformers, adapters and the hub."""
