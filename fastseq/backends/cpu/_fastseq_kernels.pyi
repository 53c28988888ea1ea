# csrc/binding.pyx defines the names, and checks the type and shape of every argument when it is called.
from typing import Any

def __getattr__(name: str) -> Any: ...
