"""Finds which logical CPUs share a core, and which share a cache. Only Linux reports this."""

from collections.abc import Collection, Iterator
from pathlib import Path

from fastseq.backends.cpu.allowance import words_of

PROCESSORS = Path("/sys/devices/system/cpu")


def _listed(path: Path) -> set[int]:
    """Parses a CPU list such as "0-3,8"."""
    runs = [part.partition("-") for word in words_of(path) for part in word.split(",")]
    return {number for first, _, last in runs for number in range(int(first), int(last or first) + 1)}


def _groups(allowed: Collection[int], file: str, root: Path) -> Iterator[set[int]]:
    """Yields the allowed CPUs in groups, as given by each CPU's `file`."""
    left = set(allowed)
    while left:
        first = min(left)
        group = _listed(root / f"cpu{first}" / file) & left | {first}
        left -= group
        yield group


def physical_cores(allowed: Collection[int], root: Path = PROCESSORS) -> set[int]:
    """Returns one logical CPU per core. A core's two threads share its FMA units, and one of ours keeps those busy."""
    return set(map(min, _groups(allowed, "topology/thread_siblings_list", root)))


def cache_share(cores: Collection[int], root: Path = PROCESSORS) -> int | None:
    """Returns the smallest share of L2 cache, in bytes, among these cores. Efficiency cores share one cache."""
    shares = []
    for group in _groups(cores, "cache/index2/shared_cpu_list", root):
        folder = root / f"cpu{min(group)}/cache/index2"
        size = "".join(words_of(folder / "size")).removesuffix("K")
        if size.isdecimal() and words_of(folder / "level") == ["2"]:
            shares.append(1024 * int(size) // len(group))
    return min(shares, default=None)
