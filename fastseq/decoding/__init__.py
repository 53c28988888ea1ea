"""Searches, written once for every model. Nothing here imports one, so models use it for `generate`."""
