import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from fastseq import checks
from fastseq.data.running_text import (
    TextBatches,
    checksum,
    mapped_ids,
    read_chunks,
    read_chunks_by_lines,
    unknown_fraction,
)
from fastseq.files import StrPath
from fastseq.layers.state import is_stateful
from fastseq.optim.ties import untied
from fastseq.tasks.language.architectures import ARCHITECTURES, TASK, batch_shape, build_model
from fastseq.tasks.language.folders import allow_sampling, generation_of, open_model, restore_generation
from fastseq.tasks.language.generator import TextGenerator, scoring_batches
from fastseq.tasks.language.presets import ADDED, LAPTOP, preset_settings
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.tokenizer.untrained import END, MERGES_SAMPLE, START
from fastseq.tokenizer.vocabularies import KINDS, train_on_running_text
from fastseq.training.checkpoints import assign
from fastseq.training.folder import CONFIG, describe_run, load_tokenizer
from fastseq.training.loop import fit
from fastseq.training.plan import TrainingPlan
from fastseq.training.process_group import open_process_group
from fastseq.training.report import speaker
from fastseq.training.run_start import Request, check_free, locked_folder, run_to_resume
from fastseq.training.settings import Preset, Settings, optimizer_maker, resolve, resumed, saved_settings
from fastseq.weights.moving import Device

HELD_OUT, MAX_HELD_OUT = 0.1, 200_000  # without a validation file: the fraction of tokens held out, and its cap
SPECIAL_TOKEN_SAMPLE = 10_000_000  # training tokens that are searched for special tokens


def _learn_vocabulary(path: StrPath, encoding: str, text: Mapping[str, Any]) -> Tokenizer:
    kind = checks.choice("tokenizer", text["tokenizer"], KINDS)
    stride = -(-Path(path).stat().st_size // MERGES_SAMPLE) if kind == "bpe" else 1
    chunks: Iterable[str] = islice(read_chunks(path, encoding), 0, None, stride)
    if text["special"]:
        chunks = (part for chunk in chunks for part in re.split(f"{START}|{END}", chunk))
    return train_on_running_text(chunks, kind, text["vocab_size"])


def _resumed_settings(
    out: Path, saved: Mapping[str, Any], preset: str | None, changes: Mapping[str, Any], say: Callable[[str], None]
) -> Settings:
    arch = ARCHITECTURES.get(str(saved["model"].get("arch")))
    arch_keys = dict.fromkeys(("arch", *(() if arch is None else arch.keys)))
    before = saved_settings(out / CONFIG, saved, LAPTOP | {"model": arch_keys}, ADDED)
    named = None
    if preset is not None:
        initial = None if saved.get("init") is None else before
        named = Preset(preset, preset_settings(preset, {"model": {"arch": before["model"]["arch"]}}, initial))
    return resumed(before, saved.get("preset"), named, changes, say)


def train_lm(
    text: StrPath,
    out: StrPath,
    *,
    valid: StrPath | None = None,
    arch: str | None = None,
    init: StrPath | None = None,
    preset: str | None = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    encoding: str = "utf-8",
    resume: bool = False,
    progress: bool = True,
    device: Device = "cpu",
    comm: Any = None,
) -> TextGenerator:
    """Trains a tokenizer and a language model on a text file, and writes a model folder to `out`.

    `init` is a model to start from, with its vocabulary. `settings` has the sections of the TOML file and overrides the
    preset, which is "laptop" by default and "finetune" with `init`. Without `valid`, the end of the text is held out.
    `comm` is passed to `fit`.
    """
    out = Path(out)
    with open_process_group(comm) as group, locked_folder(out, group):
        changes, say = {} if settings is None else settings, speaker(progress and group.is_rank_zero)
        move = group.mover(device)
        if arch is not None and isinstance(changes, Mapping) and isinstance(changes.get("model", {}), Mapping):
            changes = {**changes, "model": {**changes.get("model", {}), "arch": arch}}
        group.run_on_rank_zero(lambda: check_free(out, resume))
        files = {"training": text} | ({} if valid is None else {"validation": valid})
        checksums = {name: checksum(path, encoding) for name, path in files.items()}
        settings_of = partial(_resumed_settings, out, preset=preset, changes=changes, say=say)
        request = Request(out, TASK, resume, init, lambda _: checksums, settings_of)
        saved = group.run_on_rank_zero(partial(run_to_resume, request, say))
        if saved is not None:
            init = saved.config.get("init")
        initial = None if init is None or (saved and saved.has_checkpoint) else open_model(init, weights="float32")

        if saved is None:
            preset = preset or ("laptop" if initial is None else "finetune")
            chosen = resolve(preset_settings(preset, changes, initial and initial.settings), changes)
        else:
            chosen = saved.settings
            preset = saved.config.get("preset")
        plan = TrainingPlan(**chosen["training"])
        optimizer_for = optimizer_maker(chosen["optimizer"])
        if chosen["model"]["arch"] == "lstm" and chosen["optimizer"]["kind"] == "muon":
            raise ValueError("Muon, the optimizer of the preset 'fast', is not for an lstm; try the preset 'char'")
        if saved is not None:
            tokenizer = group.run_on_rank_zero(partial(load_tokenizer, out, saved.config, with_weights=False))
            vocab_size = saved.config.get("vocab_size")
        elif initial is not None:
            tokenizer, vocab_size = initial.tokenizer, initial.model.vocab_size
        else:
            vocab_size = len(
                tokenizer := group.run_on_rank_zero(lambda: _learn_vocabulary(text, encoding, chosen["text"]))
            )
        model = build_model(chosen, vocab_size, plan.seed, **({} if init is None else {"init_std": 0}))
        if initial is not None:
            assign(model.params, initial.model.params)
        restore_generation(model, saved.config if saved else generation_of(initial and initial.model))
        del initial
        optimizer = optimizer_for(model)
        move(model)
        batch_size, time_size = batch_shape(chosen["text"], model)

        scratch = out if out.is_dir() else None  # the ids go here, since a temporary folder may be in memory
        special = checks.flag("special", chosen["text"]["special"])
        cuts_between_words = saved is None or bool(saved.config.get("cuts_between_words"))
        read = read_chunks if cuts_between_words else read_chunks_by_lines
        ids, *others = (mapped_ids(read(path, encoding), tokenizer, scratch, special) for path in files.values())
        if special:
            allow_sampling(model, tokenizer, ids[:SPECIAL_TOKEN_SAMPLE])
        cut = len(ids) - (0 if others else min(int(HELD_OUT * len(ids)), MAX_HELD_OUT))
        ids, held_out = ids[:cut], others[0] if others else ids[cut:]
        if min(len(ids), len(held_out)) < 2:
            raise ValueError(
                f"the text is too short: {len(ids)} tokens to train on and {len(held_out)} to validate on; each needs 2"
            )
        batches = TextBatches(ids, batch_size, time_size, shuffle=not is_stateful(model), seed=plan.seed)
        weights = sum(param.size for param in untied(model.params))
        say(f"{len(ids):,} training and {len(held_out):,} validation tokens")
        if unknown := unknown_fraction(ids, tokenizer):
            say(f"{unknown:.1%} of the training tokens are unknown to the vocabulary")
        say(f"{len(tokenizer):,} tokens in the vocabulary, {weights:,} weights, {len(batches):,} batches an epoch")

        init_name = None if init is None else str(init)
        facts: dict[str, Any] = {"preset": preset, "vocab_size": vocab_size, "init": init_name, "data": checksums}
        facts["cuts_between_words"] = cuts_between_words
        if group.is_rank_zero:
            describe_run(out, TASK, chosen | facts | generation_of(model), tokenizer, is_new=saved is None)
        validation = scoring_batches(model, held_out, time_size)
        fit(model, optimizer, batches, plan, valid=validation, out=out, resume=True, progress=progress, comm=comm)
        return TextGenerator(model, tokenizer, time_size)
