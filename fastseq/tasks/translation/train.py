from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fastseq import checks
from fastseq.files import StrPath
from fastseq.tasks.translation.pairs import Pairs, Parallel
from fastseq.tasks.translation.settings import ADDED, LAPTOP, TASK, build_model, checked_max_length, preset_settings
from fastseq.tasks.translation.translator import Translator
from fastseq.tokenizer.untrained import KINDS
from fastseq.tokenizer.vocabularies import train_on_sentences
from fastseq.training.checkpoints import assign
from fastseq.training.folder import CONFIG, describe_run, load_tokenizer, read_config
from fastseq.training.loop import fit
from fastseq.training.plan import TrainingPlan
from fastseq.training.process_group import open_process_group
from fastseq.training.report import speaker
from fastseq.training.run_start import Request, check_free, locked_folder, run_to_resume
from fastseq.training.settings import Preset, Settings, optimizer_maker, resolve, resumed, saved_settings
from fastseq.weights.moving import Device

MANY_PAIRS = 10_000  # above this, training the tokenizer takes long enough to be announced


def _resumed_settings(
    out: Path, saved: Mapping[str, Any], preset: str | None, changes: Mapping[str, Any], say: Callable[[str], None]
) -> Settings:
    before = saved_settings(out / CONFIG, saved, LAPTOP, ADDED)
    initial = None if saved.get("init") is None else before
    named = None if preset is None else Preset(preset, preset_settings(preset, {}, initial))
    return resumed(before, saved.get("preset"), named, changes, say)


def _settings_of(folder: StrPath, initial: Translator) -> Settings:
    if initial._is_pretrained():
        raise ValueError(f"{folder} is a T5, which `fastseq finetune` trains")
    options = initial.model.architecture()
    return {"text": read_config(Path(folder), TASK)["text"], "model": {key: options[key] for key in LAPTOP["model"]}}


def train_translation(
    train: Parallel,
    valid: Parallel | None,
    out: StrPath,
    *,
    init: StrPath | None = None,
    preset: str | None = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    resume: bool = False,
    progress: bool = True,
    device: Device = "cpu",
    comm: Any = None,
) -> Translator:
    """Trains a tokenizer and a `Transformer` on (sources, targets), and writes a model folder to `out`.

    If `valid` is None, some pairs are held out. `init` is a translator's folder to start from, with its vocabulary.
    `settings` has the sections of the TOML file and overrides the preset, which is "laptop" by default and "finetune"
    with `init`. `comm` is passed to `fit`.
    """
    out = Path(out)
    with open_process_group(comm) as group, locked_folder(out, group):
        changes, say = {} if settings is None else settings, speaker(progress and group.is_rank_zero)
        move = group.mover(device)
        group.run_on_rank_zero(lambda: check_free(out, resume))
        corpora = [Pairs("training", train), *([] if valid is None else [Pairs("validation", valid)])]

        def checksums(config: Mapping[str, Any]) -> dict[str, str]:
            return {pairs.name: pairs.checksum(checked_max_length(config["text"])) for pairs in corpora}

        settings_of = partial(_resumed_settings, out, preset=preset, changes=changes, say=say)
        saved = group.run_on_rank_zero(
            partial(run_to_resume, Request(out, TASK, resume, init, checksums, settings_of), say)
        )
        if saved is not None:
            init = saved.config.get("init")
        initial = None if init is None or (saved and saved.has_checkpoint) else Translator.load(init, weights="float32")

        if saved is None:
            preset = preset or ("laptop" if initial is None else "finetune")
            start = None if init is None or initial is None else _settings_of(init, initial)
            chosen = resolve(preset_settings(preset, changes, start), changes)
        else:
            chosen = saved.settings
            preset = saved.config.get("preset")
        text = chosen["text"]
        plan = TrainingPlan(**chosen["training"])
        optimizer_for = optimizer_maker(chosen["optimizer"])
        max_length, max_tokens = checked_max_length(text), checks.whole_number("batch_tokens", text["batch_tokens"], 1)
        facts = {"preset": preset, "init": None if init is None else str(init), "data": checksums(chosen)}
        for pairs in corpora:
            pairs.limit(max_length)

        if saved is not None:
            tokenizer = group.run_on_rank_zero(partial(load_tokenizer, out, saved.config, with_weights=False))
        elif initial is not None:
            tokenizer = initial.tokenizer
        else:
            kind = checks.choice("tokenizer", text["tokenizer"], KINDS)
            if len(corpora[0].sources) > MANY_PAIRS:
                say("learning the vocabulary")
            tokenizer = group.run_on_rank_zero(
                lambda: train_on_sentences(corpora[0].sources + corpora[0].targets, kind, text["vocab_size"])
            )
        model = build_model(len(tokenizer), chosen["model"], plan.seed)
        if initial is not None:
            assign(model.params, initial.model.params)
        optimizer = optimizer_for(model)
        move(model)
        if valid is None:
            corpora.append(corpora[0].hold_out())
            say(f"no validation files were given, so {len(corpora[1].sources):,} of the pairs are held out")
        batches, valid_batches = (pairs.batches(tokenizer, max_tokens, plan.seed, say) for pairs in corpora)
        corpora.clear()
        weights = sum(param.size for param in model.params)
        say(f"{len(tokenizer):,} tokens, {weights:,} weights, {len(batches):,} batches an epoch")

        if group.is_rank_zero:
            describe_run(out, TASK, chosen | facts, tokenizer, is_new=saved is None)
        fit(model, optimizer, batches, plan, valid=valid_batches, out=out, resume=True, progress=progress, comm=comm)
        return Translator(model, tokenizer, max_length)
