"""Puts two versions of a definition through the same calls, and finds the first thing that differs."""

import contextlib
import io
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.book.runner.source import SHARED_ATTRIBUTES

TOLERANCE = 3e-5  # relative to the largest value in an array
_NUMERIC = np.ndarray, np.number, int, float


class Setting(NamedTuple):
    """The sizes and magnitudes of one trial. Extreme values are float64, where saturation leaves enough digits."""

    description: str
    sizes: tuple[int, ...]  # N, T, D, H and V
    dtype: type = np.float32
    inputs: float = 1
    gradients: float = 1


SETTINGS = (
    Setting("", (3, 4, 5, 6, 9)),
    Setting(" with equal sizes", (4, 4, 4, 4, 8)),
    Setting(" with a batch of one", (1, 1, 3, 2, 7)),
    Setting(" with long sequences", (17, 24, 8, 9, 40)),
    Setting(" with large inputs", (5, 3, 4, 6, 9), np.float64, inputs=25),
    Setting(" with large gradients", (2, 3, 4, 5, 9), np.float64, gradients=1e6),
    Setting(" with small values", (2, 3, 4, 5, 9), np.float64, inputs=1e-5, gradients=1e-7),
)


class Case(NamedTuple):
    """How one of the book's definitions is verified."""

    trial: Callable[["Trial"], None]
    constants: tuple[object, ...] = ()  # those in the book's version, besides small whole numbers
    compares_types: bool = True  # False where the book's version widens float32 and fastseq's does not
    samples: bool = False  # True where fastseq samples other numbers, so only statistics can be compared


class Observation(NamedTuple):
    where: str
    what: str
    when: str
    value: Any
    margin: float = 0  # an absolute tolerance, for statistics


def _snapshot(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_snapshot(x) for x in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value


class Trial:
    """One version's pass through a case. It supplies seeded inputs, and records all that a caller could observe."""

    def __init__(self, name: str, setting: Setting, attributes: Collection[str]) -> None:
        self.name, self.setting = name, setting
        self.subject: Any = None
        self.sizes = dict(zip("NTDHV", setting.sizes, strict=True))
        self.rng = np.random.default_rng(0)
        self.observations: list[Observation] = []
        self.where, self.when = name, ""
        self.error: Exception | None = None
        self._attributes = sorted(SHARED_ATTRIBUTES.intersection(attributes) - {"params", "grads"})
        self._results: list[Observation] = []
        self._output = io.StringIO()

    def shape(self, text: str) -> tuple[int, ...]:
        """Turns text such as "D,4H" into a shape."""
        return tuple(int(size[:-1] or 1) * self.sizes[size[-1]] for size in text.split(","))

    def floats(self, shape: str | tuple[int, ...], scale: float | None = None) -> Array:
        values = self.rng.standard_normal(self.shape(shape) if isinstance(shape, str) else shape)
        return (values * (self.setting.inputs if scale is None else scale)).astype(self.setting.dtype)

    def ids(self, shape: str) -> Array:
        """Returns ids that include a repeated one and zero, where there is room."""
        ids = self.rng.integers(self.sizes["V"], size=self.shape(shape))
        ids.flat[1:3] = ids.flat[0], 0
        return ids

    def observe(self, what: str, value: Any, margin: float = 0) -> None:
        self.observations.append(Observation(self.where, what, self.when, _snapshot(value), margin))

    def observe_attributes(self, instance: Any) -> None:
        for name in self._attributes:
            self.observe(f"the attribute {name}", getattr(instance, name, "missing"))

    def create(self, *args: Any) -> Any:
        self.where, self.when = f"{self.name}.__init__", ""
        return self.subject(*args)

    def call(
        self, instance: Any, method: str, *args: Any, results: str = "the result", arguments: str = "its arguments"
    ) -> Any:
        """Calls a method, or with no instance the function. `results` names what it returns, or is empty to skip it."""
        self.where = self.name if instance is None else f"{self.name}.{method}"
        returned = (self.subject if instance is None else getattr(instance, method))(*args)
        names = results.split(", ") if results else []
        if len(names) > 1:
            self.observe("the number of results", len(returned) if isinstance(returned, tuple | list) else 1)
        for name, value in zip(names, returned if len(names) > 1 else [returned], strict=False):
            self.observe(name, value)
            self._results.append(Observation(self.where, f"{name}, as later calls leave it,", "", value))
        self.observe("what it prints", self._output.getvalue())
        self.observe(f"the effect on {arguments}", args)
        return returned

    def run(self, case: Case, define: Callable[[], Any]) -> None:
        np.random.seed(0)
        try:
            with contextlib.redirect_stdout(self._output):
                self.subject = define()
                case.trial(self)
        except Exception as error:
            self.error = error
            return
        self.observations += self._results
        self.where, self.when = self.name, ""
        if not case.samples:
            self.observe("its use of random numbers", np.random.random())


def _agree(theirs: Any, ours: Any, margin: float) -> bool:
    if isinstance(ours, list):
        is_as_long = isinstance(theirs, list) and len(theirs) == len(ours)
        return is_as_long and all(_agree(a, b, margin) for a, b in zip(theirs, ours, strict=True))
    if isinstance(ours, _NUMERIC):
        if not isinstance(theirs, _NUMERIC):
            return False
        a, b = np.asarray(theirs), np.asarray(ours)
        if a.shape != b.shape or a.dtype.kind not in "biuf":
            return False
        if a.dtype == b.dtype and a.tobytes() == b.tobytes():  # most are, and this is quick
            return True
        a, b = a.astype(np.float64), b.astype(np.float64)
        return bool((np.abs(a - b) <= margin + TOLERANCE * np.abs(b).max(initial=0)).all())
    if isinstance(ours, str | dict | None):
        return type(theirs) is type(ours) and theirs == ours
    return isinstance(theirs, type(ours))  # an inner layer, whose effect is compared


def _differences(theirs: Trial, ours: Trial, compares_types: bool) -> Iterator[str]:
    for a, b in zip(theirs.observations, ours.observations, strict=False):
        if not _agree(a.value, b.value, b.margin):
            yield f"{b.where}: {b.what} differs{b.when}"
        elif compares_types and isinstance(b.value, np.ndarray) and b.value.ndim and a.value.dtype != b.value.dtype:
            yield f"{b.where}: {b.what} is {a.value.dtype} instead of {b.value.dtype}"
    for trial in (theirs, ours):
        if trial.error:
            yield f"{trial.where}: raises {type(trial.error).__name__} ({trial.error}){trial.when}"


def first_difference(
    name: str, case: Case, define: Callable[[], Any], replacement: Any, attributes: Collection[str]
) -> str | None:
    """Compares what `define` returns with the replacement. `attributes` are those that the user's class sets."""
    for setting in SETTINGS:
        theirs, ours = Trial(name, setting, attributes), Trial(name, setting, attributes)
        theirs.run(case, define)
        ours.run(case, lambda: replacement)
        for found in _differences(theirs, ours, case.compares_types and setting.dtype is np.float32):
            return found + setting.description
    return None
