"""The specification: every op of the contract as plain array code, for any float type."""

from typing import TYPE_CHECKING

from fastseq.backends.assembly import Op, own_ops

globals().update(own_ops(__name__))

if TYPE_CHECKING:

    def __getattr__(name: str) -> Op: ...
