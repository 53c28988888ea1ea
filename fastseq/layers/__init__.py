"""Layers: they check their arguments, keep what backward needs, and call one backend op."""
