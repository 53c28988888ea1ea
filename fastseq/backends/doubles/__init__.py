"""float64 on the host. It is the reference, but for a few ops on tiny arrays, such as the book's first models have."""

from fastseq.backends import reference
from fastseq.backends.assembly import all_ops

globals().update(all_ops(__name__, fallback=reference))
