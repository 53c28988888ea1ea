"""Which of the processors that Linux lists are one core, and which share a cache. Elsewhere nothing is known."""

from collections.abc import Collection, Iterator
from pathlib import Path

from fastseq.backends.cpu.allowance import words_of

PROCESSORS = Path("/sys/devices/system/cpu")


def _listed(path: Path) -> set[int]:
    """From text such as "0-3,8"."""
    runs = [part.partition("-") for word in words_of(path) for part in word.split(",")]
    return {number for first, _, last in runs for number in range(int(first), int(last or first) + 1)}


def _groups(allowed: Collection[int], file: str, root: Path) -> Iterator[set[int]]:
    """The allowed processors, as that file of each one groups them."""
    left = set(allowed)
    while left:
        first = min(left)
        group = _listed(root / f"cpu{first}" / file) & left | {first}
        left -= group
        yield group


def physical_cores(allowed: Collection[int], root: Path = PROCESSORS) -> set[int]:
    """One processor of each. A core's two threads share its multipliers, which one thread of ours keeps busy."""
    return set(map(min, _groups(allowed, "topology/thread_siblings_list", root)))


def cache_share(cores: Collection[int], root: Path = PROCESSORS) -> int | None:
    """The fewest bytes of level 2 cache that any of these has to itself. Efficient cores share one among several."""
    shares = []
    for group in _groups(cores, "cache/index2/shared_cpu_list", root):
        folder = root / f"cpu{min(group)}/cache/index2"
        size = "".join(words_of(folder / "size")).removesuffix("K")
        if size.isdecimal() and words_of(folder / "level") == ["2"]:
            shares.append(1024 * int(size) // len(group))
    return min(shares, default=None)
