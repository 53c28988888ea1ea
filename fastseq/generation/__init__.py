"""Sampling, greedy search and beam search, for every model that can decode."""
