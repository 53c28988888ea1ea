"""Trains a language model on a text file."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from fastseq import checks
from fastseq.book.models.rnnlm import BetterRnnlm
from fastseq.data import running_text
from fastseq.data.running_text import TextBatches, mapped_ids, read_chunks, read_chunks_by_lines, unknown_fraction
from fastseq.files import StrPath
from fastseq.io.parsing import Json
from fastseq.layers.state import is_stateful
from fastseq.models.bases.saving import family_name
from fastseq.models.registry import family_named
from fastseq.notices import notify
from fastseq.optim.ties import untied
from fastseq.tasks.job import Data, Run, run_job
from fastseq.tasks.language.generator import TextGenerator, scoring_batches
from fastseq.tasks.language.presets import ARCHITECTURES, LONGEST_CONTEXT, PRESETS, TextSettings
from fastseq.tasks.new_models import NewModelJob
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.tokenizer.untrained import END, MERGES_SAMPLE, START
from fastseq.tokenizer.vocabularies import KINDS, train_on_running_text
from fastseq.training.settings import Settings, checked_changes
from fastseq.weights.moving import Device

HELD_OUT, MAX_HELD_OUT = 0.1, 200_000  # without a validation file: the fraction of tokens held out, and its cap
SPECIAL_TOKEN_SAMPLE = 10_000_000  # training tokens that are searched for special tokens


def _family(arch: object) -> Any:
    if (family := family_named("gpt2" if arch == "gpt" else arch)) is None:
        raise ValueError(f"the run's arch {arch!r} is not a registered family")
    return family


class LanguageModelJob(NewModelJob):
    task_class = TextGenerator
    presets = PRESETS
    default_preset = "laptop"

    def __init__(self, run: Run, files: Mapping[str, StrPath], encoding: str) -> None:
        super().__init__(run)
        self.files = files
        self.encoding = encoding

    def new_settings(self, changes: Settings) -> Settings:
        settings = super().new_settings(changes)
        if self.initial and self.initial.model.max_len and "time_size" not in changes.get("text", {}):
            settings["text"]["time_size"] = min(settings["text"]["time_size"], self.initial.model.max_len)
        if self.initial and "special" not in changes.get("text", {}):
            settings["text"]["special"] = bool(self.initial._saved.get("data", {}).get("special"))
        if settings["model"]["arch"] == "lstm" and settings["optimizer"]["kind"] == "muon":
            raise ValueError("Muon, the optimizer of the preset 'fast', is not for an lstm; try the preset 'char'")
        return settings

    def model_section(self, section: Json, changes: Json) -> Json:
        if self.initial is not None:
            arch = "gpt" if (name := family_name(self.initial.model)) == "gpt2" else name
            section = self.initial.model.architecture()
        else:
            arch = checks.choice("arch", changes.get("arch", section["arch"]), ARCHITECTURES)
            section |= {"activation": "swish"} if arch == "llama" else {}
        if arch == "lstm":
            width = section.get("hidden_size") or section["d_model"]
            return {"arch": arch, "d_model": width, "dropout": section.get("dropout_ratio", section.get("dropout"))}
        names = [field.name for field in fields(_family(arch).config_class) if field.name != "vocab_size"]
        return {"arch": arch} | {name: section[name] for name in names}

    def constructor(self, vocab_size: int) -> tuple[Any, Json]:
        settings = self.run.record.settings["model"] | {"vocab_size": vocab_size}
        family = _family(settings.pop("arch", None))
        if family is BetterRnnlm:
            width = checks.whole_number("d_model", settings.pop("d_model", None), 1)
            dropout = checks.number("dropout", settings.pop("dropout", None), 0, 1, below_high=True)
            settings |= {"wordvec_size": width, "hidden_size": width, "dropout_ratio": dropout}
        if settings.get("max_len", 0) is None:
            settings["max_len"] = self.text.time_size
        checks.whole_number("mem_len", settings.get("mem_len", 0), 0, LONGEST_CONTEXT)
        return family, settings

    def checksums(self) -> dict[str, str]:
        return {name: running_text.checksum(path, self.encoding) for name, path in self.files.items()}

    def learn_vocabulary(self) -> Tokenizer:
        path = self.files["training"]
        kind = checks.choice("tokenizer", self.text.tokenizer, KINDS)
        stride = -(-Path(path).stat().st_size // MERGES_SAMPLE) if kind == "bpe" else 1
        chunks: Iterable[str] = islice(read_chunks(path, self.encoding), 0, None, stride)
        if self.text.special:
            chunks = (part for chunk in chunks for part in re.split(f"{START}|{END}", chunk))
        return train_on_running_text(chunks, kind, self.text.vocab_size)

    def prepare(self) -> Data:
        out, record, _, _, say = self.run
        self.text = text = TextSettings(**record.settings["text"])
        model, tokenizer = self.build_parts()
        if isinstance(model, BetterRnnlm) and record.base["name"] is None:
            embedding = model.layers[0].W
            embedding *= 200 / embedding.shape[1] ** 0.5  # at the book's scale, Adam stalls at word frequencies
        self.task = generator = TextGenerator(model, tokenizer, text.time_size)

        read = read_chunks if record.cuts_between_words else read_chunks_by_lines
        scratch = out if out.is_dir() else None  # the ids go here, since a temporary folder may be in memory
        texts = (read(path, self.encoding) for path in self.files.values())
        ids, *others = (mapped_ids(chunks, tokenizer, scratch, text.special) for chunks in texts)
        generator._skip_unseen(ids[:SPECIAL_TOKEN_SAMPLE] if text.special else ())
        cut = len(ids) - (0 if others else min(int(HELD_OUT * len(ids)), MAX_HELD_OUT))
        held_out = others[0] if others else ids[cut:]
        ids = ids[:cut]
        if min(len(ids), len(held_out)) < 2:
            raise ValueError(f"the text is too short: {len(ids)} tokens to train on and {len(held_out)} to validate on")
        seed = record.settings["training"]["seed"]
        batches = TextBatches(ids, text.batch_size, text.time_size, shuffle=not is_stateful(model), seed=seed)
        weights = sum(param.size for param in untied(model.params))
        say(f"{len(ids):,} training and {len(held_out):,} validation tokens")
        notify(round(unknown_fraction(ids, tokenizer) * len(ids)), "training token", "unknown to the vocabulary")
        say(f"{len(tokenizer):,} tokens in the vocabulary, {weights:,} weights, {len(batches):,} batches an epoch")
        return Data(batches, scoring_batches(model, held_out, text.time_size))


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
    """Learn a vocabulary and train a language model on a text file.

    This is the command ``fastseq train lm``. :doc:`/docs/language` describes the presets and the settings.
    It needs the ``text`` extra.

    Parameters
    ----------
    text : str or path
        A plain text file. It may be larger than memory.
    out : str or path
        The folder for the model, its log and checkpoints.
    valid : str or path, optional
        The validation text. By default, the last tenth of `text` is held out, up to 200,000 tokens.
    arch : {"gpt", "llama", "xl", "lstm"}, optional
        `GPT`, `Llama`, `TransformerXL` or `BetterRnnlm`. The default is "gpt", or "llama" with the preset "fast".
    init : str or path, optional
        The folder or Hugging Face name of a model to start from. The run keeps its sizes and vocabulary, and may
        change only its dropout ratios.
    preset : {"laptop", "char", "fast", "word", "finetune"}, optional
        The model size and hyperparameters. The default is "laptop", or "finetune" with `init`.
    settings : dict of dict, optional
        Changes to the preset, in the sections "text", "model", "optimizer" and "training" of the ``--config`` file.
        An example is ``{"training": {"max_steps": 500}}``.
    encoding : str, default "utf-8"
        The encoding of the files.
    resume : bool, default False
        Continue the run in `out`, or start one if it has no checkpoint. The limits `max_steps`, `max_epochs`,
        `max_minutes` and `patience` may change, but the data and the other settings may not.
    progress : bool, default True
        Print progress to standard error.
    device : {"cpu", "cuda"}, default "cpu"
        Where the model runs.
    comm : mpi4py communicator, optional
        The processes that train together. See :doc:`/docs/scaling`.

    Returns
    -------
    TextGenerator
        The trained model and its tokenizer.

    See Also
    --------
    finetune : Train on chats, or on prompts and completions.
    """
    files = {"training": text} | ({} if valid is None else {"validation": valid})
    job = partial(LanguageModelJob, files=files, encoding=encoding)
    changes = checked_changes(settings, model={"arch": arch})
    options: Json = {"resume": resume, "progress": progress, "device": device, "comm": comm}
    return run_job("train lm", job, out, base=init, preset=preset, settings=changes, **options)
