"""The float64 CPU backend. It is the reference, except for a few ops on tiny arrays, as in the book's first models."""

from fastseq.backends import reference
from fastseq.backends.assembly import all_ops

globals().update(all_ops(__name__, fallback=reference))
