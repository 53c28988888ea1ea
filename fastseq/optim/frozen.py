"""The placeholder that `grads` holds for a frozen weight."""

from typing import Any

import numpy as np

from fastseq.backends.contract import Array

_ZERO = bytes(32)  # one element of any float type


class FrozenGradient(np.ndarray):
    """A gradient that reads as zeros, takes no memory, and ignores writes.

    Layers, gradient clipping and optimizers therefore work without knowing about freezing. It is always on the CPU,
    wherever its weight is. A copy of it is an ordinary array.
    """

    def __setitem__(self, key: Any, value: Any) -> None:
        if not is_frozen(self):
            super().__setitem__(key, value)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        targets = inputs[:1] if method == "at" else options.get("out", ())
        if targets and is_frozen(targets[0]):
            return targets[0]
        if "out" in options:
            options["out"] = tuple(map(_plain, targets))
        return getattr(ufunc, method)(*map(_plain, inputs), **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        target = args[0] if function is np.copyto else options.get("out")
        if is_frozen(target):
            return target
        return super().__array_function__(function, types, args, options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if is_frozen(self):
            return frozen_gradient, (self.shape, self.dtype)
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.view() if is_frozen(self) else self.copy()


def _plain(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, FrozenGradient) else value


def frozen_gradient(shape: tuple[int, ...], dtype: Any) -> Array:
    return FrozenGradient(shape, dtype, _ZERO, strides=(0,) * len(shape))


def is_frozen(grad: Any) -> bool:
    return type(grad) is FrozenGradient and not grad.flags.writeable
