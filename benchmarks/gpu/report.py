"""Turns the stages' outcomes into a Markdown page that is safe to share."""

import getpass
import json
import re
import socket
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.rows import OURS, PEER_TITLES, ROWS
from benchmarks.gpu.stages import PASSED, ROOT, Outcome

VERSION = 1  # of the page's layout
TOLERANCE = 1e-3  # of a result's norm
KEPT_AT_EACH_END = 40_000  # characters of a long output, for its first failures and its summary
LETTER = r"[^\W_]"  # or digit
ALWAYS_SHOWN = "machine", "tests"


class Timing(NamedTuple):
    seconds: float
    megabytes: float
    results: list[list[float]]  # each one's norm and projections


def anonymised(text: str) -> str:
    """Replaces the folders, the user's name and the host's name."""
    folders = {Path.home(): "~", Path(tempfile.gettempdir()): "<temp>", ROOT: "<checkout>"}
    folders |= dict.fromkeys(map(Path, (sys.prefix, sys.base_prefix)), "<python>")
    private = {str(spelling): label for path, label in folders.items() for spelling in (path, path.resolve())}
    private.pop("/", None)
    private[socket.gethostname()] = "<host>"
    with suppress(KeyError, OSError):  # a container's user may have no name
        private[getpass.getuser()] = "<user>"
    longest_first = sorted(filter(None, private), key=len, reverse=True)
    whole_words = [re.escape(x) if x[0] == "/" else f"(?<!{LETTER}){re.escape(x)}" for x in longest_first]
    return re.sub(f"({'|'.join(whole_words)})(?!{LETTER})", lambda found: private[found[0]], text)


def timing_of(outcome: Outcome | None) -> Timing | None:
    if outcome is None or outcome.status != PASSED:
        return None
    return Timing(**json.loads(re.findall(r'^\{"seconds".*', outcome.output, re.MULTILINE)[-1]))


def agree(ours: Timing, theirs: Timing) -> bool:
    """NaN agrees with nothing."""
    return len(ours.results) == len(theirs.results) and all(
        abs(a - b) <= TOLERANCE * expected[0]
        for found, expected in zip(ours.results, theirs.results, strict=True)
        for a, b in zip(found, expected, strict=True)
    )


def comparisons(outcomes: Sequence[Outcome]) -> dict[tuple[str, str], tuple[Timing | None, Timing | None]]:
    """Maps each workload and peer to fastseq's timing and the peer's."""
    timings = {outcome.name: outcome for outcome in outcomes}.get
    return {
        (workload, peer): (timing_of(timings(f"{workload} {OURS}")), timing_of(timings(f"{workload} {peer}")))
        for workload, row in ROWS.items()
        for peer in row.aims
    }


def all_is_well(outcomes: Sequence[Outcome]) -> bool:
    """A missed aim does not count."""
    results_agree = all(agree(ours, theirs) for ours, theirs in comparisons(outcomes).values() if ours and theirs)
    return results_agree and all(outcome.status == PASSED for outcome in outcomes)


def _timings(outcomes: Sequence[Outcome]) -> list[str]:
    lines = [
        "| Work | Peer | fastseq, ms | Peer, ms | Speed-up | Aim | fastseq, MB | Peer, MB |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    for (workload, peer), (ours, theirs) in comparisons(outcomes).items():
        speed_up = ""
        if ours and theirs:
            speed_up = f"{theirs.seconds / ours.seconds:.2f}" if agree(ours, theirs) else "results differ"
        times = [f"{1000 * x.seconds:.3f}" if x else "not timed" for x in (ours, theirs)]
        memory = [f"{x.megabytes:.0f}" if x else "" for x in (ours, theirs)]
        cells = ROWS[workload].title, PEER_TITLES[peer], *times, speed_up, str(ROWS[workload].aims[peer]), *memory
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def page(outcomes: Sequence[Outcome], planned: Sequence[str], tiny: bool) -> str:
    """`planned` has the name of every stage, so that a report that was cut short says so."""
    lines = [f"# fastseq GPU report, version {VERSION}", "", "| Stage | Outcome | Seconds |", "|---|---|--:|"]
    lines += [f"| {x.name} | {x.status} | {x.seconds:.1f} |" for x in outcomes]
    lines += [f"| {name} | did not finish | |" for name in planned[len(outcomes) :]]
    method = "Each time is the median step in float32, without TF32 and with random weights. MB is the GPU's memory."
    lines += ["", "## Timings", "", "**The sizes are tiny, so the times mean nothing.**" if tiny else method, ""]
    lines += [*_timings(outcomes), "", "The book's code is timed only if BOOK_DIR names a checkout of it."]
    for outcome in outcomes:
        if outcome.output.strip() and (outcome.status != PASSED or outcome.name in ALWAYS_SHOWN):
            shown = anonymised(outcome.output).rstrip()
            if len(shown) > 2 * KEPT_AT_EACH_END:
                shown = f"{shown[:KEPT_AT_EACH_END]}\n[...]\n{shown[-KEPT_AT_EACH_END:]}"
            lines += ["", f"## Output of {outcome.name}", "", *(f"    {line}" for line in shown.splitlines())]
    return "\n".join(lines) + "\n"
