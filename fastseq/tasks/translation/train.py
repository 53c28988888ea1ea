"""Trains a translator on parallel text."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from fastseq import checks
from fastseq.files import StrPath
from fastseq.io.parsing import Json
from fastseq.models.transformer import Transformer
from fastseq.tasks.job import Data, Run, run_job
from fastseq.tasks.new_models import NewModelJob
from fastseq.tasks.translation.pairs import Pairs, Parallel
from fastseq.tasks.translation.presets import PRESETS, TextSettings
from fastseq.tasks.translation.sentences import are_single_sentences
from fastseq.tasks.translation.translator import Translator
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.tokenizer.untrained import KINDS
from fastseq.tokenizer.vocabularies import train_on_sentences
from fastseq.weights.moving import Device

MANY_PAIRS = 10_000  # above this, training the tokenizer takes long enough to be announced


class TranslationJob(NewModelJob):
    task_class = Translator
    presets = PRESETS
    default_preset = "fast"

    def __init__(self, run: Run, corpora: Mapping[str, Parallel]) -> None:
        super().__init__(run)
        self.corpora = corpora

    def model_section(self, section: Json, changes: Json) -> Json:
        if self.initial is None:
            return section
        if not isinstance(self.initial.model, Transformer):
            raise ValueError(f"the initial model is a {type(self.initial.model).__name__}; use `fastseq finetune`")
        return {key: x for key, x in self.initial.model.architecture().items() if key in section}

    def constructor(self, vocab_size: int) -> tuple[Any, Json]:
        return Transformer, self.run.record.settings["model"] | {"vocab_size": vocab_size}

    def checksums(self) -> dict[str, str]:
        self.text = TextSettings(**self.run.record.settings["text"])
        self.pairs = [Pairs(name, corpus, self.text.max_length) for name, corpus in self.corpora.items()]
        return {pairs.name: pairs.checksum() for pairs in self.pairs}

    def learn_vocabulary(self) -> Tokenizer:
        kind = checks.choice("tokenizer", self.text.tokenizer, KINDS)
        if len(self.pairs[0].sources) > MANY_PAIRS:
            self.run.say("learning the vocabulary")
        return train_on_sentences(self.pairs[0].sources + self.pairs[0].targets, kind, self.text.vocab_size)

    def prepare(self) -> Data:
        _, record, _, _, say = self.run
        model, tokenizer = self.build_parts()
        self.task = translator = Translator(model, tokenizer, self.text.max_length)
        translator.by_sentence = are_single_sentences(self.pairs[0].sources)
        if len(self.pairs) == 1:
            self.pairs += self.pairs[0].hold_out(record.splits_duplicates, say)
        seed = record.settings["training"]["seed"]
        batches, *valid = (pairs.batches(tokenizer, self.text.batch_tokens, seed, say) for pairs in self.pairs)
        self.pairs.clear()
        weights = sum(param.size for param in model.params)
        say(f"{len(tokenizer):,} tokens, {weights:,} weights, {len(batches):,} batches an epoch")
        return Data(batches, valid[0] if valid else None)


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
    """Learn a vocabulary and train a `Transformer` on pairs of sentences.

    This is the command ``fastseq train translation``. Pairs with an empty side, or with more than `max_length` tokens
    on a side, are skipped and counted. :doc:`/docs/translation` describes the presets and the settings.
    It needs the ``text`` extra.

    Parameters
    ----------
    train : tuple of two lists of str
        The source sentences and their translations, as ``(sources, targets)``.
    valid : tuple of two lists of str, or None
        The validation pairs. With None, a twentieth of `train` is held out, up to 1,000 pairs.
    out : str or path
        The folder for the model, its log and checkpoints.
    init : str or path, optional
        The folder of a translator to start from. The run keeps its sizes and vocabulary. For a T5, use `finetune`.
    preset : {"fast", "laptop", "tiny", "transformer-tiny", "base", "finetune"}, optional
        The model size and hyperparameters. The default is "fast", or "finetune" with `init`.
    settings : dict of dict, optional
        Changes to the preset, in the sections "text", "model", "optimizer" and "training" of the ``--config`` file.
        An example is ``{"training": {"max_steps": 500}}``.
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
    Translator
        The trained model and its tokenizer.
    """
    job = partial(TranslationJob, corpora={"training": train} | ({} if valid is None else {"validation": valid}))
    options: Json = {"resume": resume, "progress": progress, "device": device, "comm": comm}
    return run_job("train translation", job, out, base=init, preset=preset, settings=settings, **options)
