import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.data.batches import Ragged, TokenBatches
from fastseq.data.lines import checked_pairs
from fastseq.data.tokenizer import LINES_AT_ONCE, Tokenizer
from fastseq.data.untrained import KINDS
from fastseq.files import StrPath
from fastseq.optim.optimizers import AdamW
from fastseq.tasks.translation.settings import ADDED, LAPTOP, TASK, build_model, checked_max_length, preset_settings
from fastseq.tasks.translation.translator import Translator, tidied
from fastseq.training.folder import CONFIG, TOKENIZER, check_same_text, config_to_resume, describe_run
from fastseq.training.loop import fit
from fastseq.training.plan import TrainingPlan
from fastseq.training.report import speaker
from fastseq.training.settings import Preset, resolve, resumed, saved_settings
from fastseq.training.team import working_together
from fastseq.weights.moving import Device

Parallel = tuple[Iterable[str], Iterable[str]]
LONGEST_TOKEN = 40  # characters, on average over a line. Past it a line is over-long without being tokenized.


class Pairs:
    """The pairs that have text on both sides."""

    def __init__(self, name: str, pairs: Parallel, max_length: int) -> None:
        if not isinstance(pairs, tuple | list) or len(pairs) != 2:
            raise TypeError(f"the {name} data must be two lists of lines: the sources and the targets")
        given = list(
            zip(
                *(map(tidied, side) for side in checked_pairs((f"{name} sources", f"{name} targets"), *pairs)),
                strict=True,
            )
        )
        filled = [pair for pair in given if all(pair)]
        kept = [pair for pair in filled if max(map(len, pair)) <= LONGEST_TOKEN * max_length]
        self.name, self.max_length, self.empty, self.filled = name, max_length, len(given) - len(filled), len(filled)
        self.sources, self.targets = [source for source, _ in kept], [target for _, target in kept]
        self._require(len(kept))

    def _require(self, count: int) -> None:
        if count == 0:
            cause = (
                f"every pair has a side of over {self.max_length} tokens"
                if self.filled
                else "no pair has text on both sides"
            )
            raise ValueError(f"the {self.name} data is empty: {cause}")

    def checksum(self) -> str:
        digest = hashlib.sha256()
        for line in self.sources + self.targets:
            digest.update(line.encode() + b"\n")
        return digest.hexdigest()

    def batches(self, tokenizer: Tokenizer, max_tokens: int, seed: int, say: Callable[[str], None]) -> TokenBatches:
        def encoded(lines: list[str]) -> Iterator[list[int]]:
            for start in range(0, len(lines), LINES_AT_ONCE):
                yield from tokenizer.encode_batch(lines[start : start + LINES_AT_ONCE])

        sources, targets = Ragged("sources", encoded(self.sources)), Ragged("targets", encoded(self.targets))
        kept = np.flatnonzero(np.maximum(sources.lengths, targets.lengths) <= self.max_length).tolist()
        self._require(len(kept))
        say(f"{len(kept):,} {self.name} pairs; skipped {self.empty:,} empty and {self.filled - len(kept):,} over-long")
        start, end = tokenizer.start_id, tokenizer.end_id
        marked = ([*sources[i], end] for i in kept), ([start, *targets[i], end] for i in kept)
        return TokenBatches(*marked, max_tokens, seed=seed)


def train_translation(
    train: Parallel,
    valid: Parallel,
    out: StrPath,
    *,
    preset: str | None = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    resume: bool = False,
    progress: bool = True,
    device: Device = "cpu",
    comm: Any = None,
) -> Translator:
    """Learns a vocabulary and a `Transformer` from (sources, targets), and leaves a model folder at `out`.

    `settings` changes the preset, "laptop" by default, and has the sections of the TOML file. `comm` is that of `fit`.
    """
    with working_together(comm) as team:
        out, changes, say = Path(out), {} if settings is None else settings, speaker(progress and team.leads)
        move = team.mover(device)
        if (saved := team.from_leader(lambda: config_to_resume(out, TASK, resume, say))) is None:
            preset = preset or "laptop"
            chosen = resolve(preset_settings(preset), changes)
        else:
            named = None if preset is None else Preset(preset, preset_settings(preset))
            preset = saved.get("preset")
            chosen = resumed(saved_settings(out / CONFIG, saved, LAPTOP, ADDED), preset, named, changes, say)
        text, plan, optimizer = chosen["text"], TrainingPlan(**chosen["training"]), AdamW(**chosen["optimizer"])
        checks.positive("lr", optimizer.lr)
        max_length, max_tokens = checked_max_length(text), checks.whole_number("batch_tokens", text["batch_tokens"], 1)

        corpora = Pairs("training", train, max_length), Pairs("validation", valid, max_length)
        checksums = {pairs.name: pairs.checksum() for pairs in corpora}
        check_same_text(out, saved, checksums)
        if saved is None:
            kind = checks.choice("tokenizer", text["tokenizer"], KINDS)
            learn = partial(Tokenizer.train, corpora[0].sources + corpora[0].targets, kind, text["vocab_size"])
        else:
            learn = partial(Tokenizer.load, out / TOKENIZER)
        tokenizer = team.from_leader(learn)
        model = move(build_model(len(tokenizer), chosen["model"], plan.seed))
        batches, valid_batches = (pairs.batches(tokenizer, max_tokens, plan.seed, say) for pairs in corpora)
        del corpora, learn
        weights = sum(param.size for param in model.params)
        say(f"{len(tokenizer):,} tokens, {weights:,} weights, {len(batches):,} batches an epoch")

        if team.leads:
            describe_run(
                out, TASK, {**chosen, "preset": preset, "data": checksums}, tokenizer if saved is None else None
            )
        fit(model, optimizer, batches, plan, valid=valid_batches, out=out, resume=True, progress=progress, comm=comm)
        return Translator(model, tokenizer, max_length)
