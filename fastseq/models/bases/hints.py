"""The types in the models' signatures."""

import os
from typing import Any, Literal

from numpy.typing import NDArray

Array = NDArray[Any]
Activation = Literal["relu", "gelu", "gelu_tanh", "swish"]
StrPath = str | os.PathLike[str]
Generated = list[int] | list[list[int]]  # flat for a batch of one, as in the book
