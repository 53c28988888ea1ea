"""Text embeddings from an encoder, pooled as the checkpoint's sentence-transformers files specify."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.data.batches import Ragged
from fastseq.data.labelled import label_of
from fastseq.data.lines import checked_lines
from fastseq.data.records import Rows, read_records
from fastseq.data.similar_texts import AnchorColumns, embedding_columns
from fastseq.io import layout
from fastseq.io.checkpoint import Checkpoint
from fastseq.io.parsing import Json, check_keys, unsupported
from fastseq.io.source import source_of
from fastseq.models.registry import family_of
from fastseq.tasks.base import ENCODER, Task, open_parts
from fastseq.tasks.encoding import encode_sequences, length_limit, run_in_batches
from fastseq.tasks.retrieval import RetrievalScore, label_score, pair_score
from fastseq.tokenizer.tokenizer import Tokenizer

Pooling = Literal["mean", "cls", "max", "last"]
POOLING_KEYS: dict[str, Pooling] = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max", "lasttoken": "last"}
# For each module, the only values that some of its keys may have, and the other keys that are honoured or harmless.
MODULE_KEYS: dict[str, tuple[dict[str, list[object]], str]] = {
    "Transformer": (
        {
            "transformer_task": ["feature-extraction"],
            "modality_config": [{"text": {"method": "forward", "method_output_name": "last_hidden_state"}}],
            "module_output_name": ["token_embeddings"],
        },
        "max_seq_length do_lower_case unpad_inputs",
    ),
    "Pooling": ({}, "embedding_dimension word_embedding_dimension pooling_mode include_prompt"),
    "Normalize": ({"module_input_name": ["sentence_embedding"], "module_output_name": ["sentence_embedding"]}, " "),
}


def _pooling_of(config: Json, name: str) -> Pooling:
    modes = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    modes = modes or np.ravel(config.get("pooling_mode") or "mean").tolist()
    found: Any = POOLING_KEYS.get(modes[0], modes[0])
    if len(modes) > 1 or found not in get_args(Pooling):
        raise ValueError(f"{name} pools by {' and '.join(map(str, modes))}, which fastseq does not support")
    return found


def embedding_options(files: Json, name: str) -> Json:
    """Returns the arguments of `Embedder` for these files. With no files, it takes the mean of the tokens."""
    settings = files.get(layout.PROMPTS, {})
    known = "__version__ prompts default_prompt_name similarity_fn_name truncate_dim"
    check_keys(settings, name, {"model_type": ["SentenceTransformer", "CrossEncoder"]}, known)
    prompt_name = settings.get("default_prompt_name")
    options: Json = {"prompt": prompt_name and (settings.get("prompts") or {}).get(prompt_name)}
    if prompt_name and options["prompt"] is None:
        raise unsupported(name, "default_prompt_name", prompt_name)
    options = {"prompt": options["prompt"] or "", "dimensions": settings.get("truncate_dim")}
    for module in files.get(layout.MODULES, ()):
        kind = str(module.get("type")).rpartition(".")[2] if isinstance(module, dict) else None
        if kind not in MODULE_KEYS or (kind == "Transformer" and module.get("path")):
            raise ValueError(f"{name} has the module {kind} in its modules.json, which fastseq does not support")
        config = files.get(layout.TRANSFORMER if kind == "Transformer" else f"{module.get('path')}/{layout.CONFIG}", {})
        check_keys({key: x for key, x in config.items() if "pooling_mode_" not in key}, name, *MODULE_KEYS[kind])
        if kind == "Transformer":
            options |= {"max_length": config.get("max_seq_length"), "lower_case": bool(config.get("do_lower_case"))}
        elif kind == "Normalize":
            options["normalize"] = True
        elif not config or (options["prompt"] and config.get("include_prompt") is False):
            raise ValueError(f"{name} lacks its pooling settings, or has include_prompt = False, which is unsupported")
        else:
            options["pooling"] = _pooling_of(config, name)
    return options


def _pooled(hs: Array, lengths: Array, pooling: Pooling) -> Array:
    """Pools hidden states hs (N, T, D), which are zero at padding, into vectors (N, D)."""
    if pooling == "mean":
        return hs.sum(axis=1) / lengths[:, None].astype(hs.dtype)
    if pooling == "max":
        return hs.max(axis=1, where=(np.arange(hs.shape[1]) < lengths[:, None])[..., None], initial=-np.inf)
    return hs[np.arange(len(hs)), 0 if pooling == "cls" else lengths - 1]


def normalize_in_place(vectors: Array) -> None:
    """Scales each of the vectors (N, D) to length 1, unless it is zero."""
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


class Embedder(Task):
    """Compute sentence embeddings with a text encoder.

    `Embedder.load` takes the parameters below from the checkpoint's sentence-transformers files. A checkpoint without
    those files uses mean pooling. A module other than Transformer, Pooling and Normalize, such as Dense, is refused,
    and so is an unknown key.

    Parameters
    ----------
    model : EncoderModel
        The encoder, such as a `Bert`.
    tokenizer : Tokenizer
    pooling : {"mean", "cls", "max", "last"}, default "mean"
        How a text's hidden states become one vector: their mean, the first token's, their maximum or the last token's.
    normalize : bool, default False
        Scale each vector to length 1.
    max_length : int, optional
        Longer texts are truncated to this many tokens, with a `TextWarning`. The default is the tokenizer's limit.
        It never exceeds the model's `max_len`.
    lower_case : bool, default False
        Convert each text to lower case.
    prompt : str, default ""
        Text to put before each input, such as ``"query: "``.
    dimensions : int, optional
        Keep only this many leading values of each vector, after any normalisation.

    Attributes
    ----------
    model, tokenizer, pooling, normalize, max_length, lower_case, prompt, dimensions
        As above.

    Notes
    -----
    An embedder whose parameters differ from its checkpoint's cannot be saved.

    Examples
    --------
    >>> tokenizer = fastseq.Tokenizer.train(["a cat", "a dog"], "word")
    >>> model = fastseq.Bert(len(tokenizer), d_model=16, n_heads=2, n_layers=1, d_ff=32)
    >>> fastseq.Embedder(model, tokenizer).embed(["a cat", "dog"]).shape
    (2, 16)
    """

    _kind = ENCODER

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer,
        pooling: Pooling = "mean",
        normalize: bool = False,
        max_length: int | None = None,
        lower_case: bool = False,
        *,
        prompt: str = "",
        dimensions: int | None = None,
    ) -> None:
        super().__init__(model, tokenizer)
        self.pooling = checks.choice("pooling", pooling, get_args(Pooling))
        self.normalize = checks.flag("normalize", normalize)
        self.max_length = length_limit(model, tokenizer, max_length)
        self.lower_case = checks.flag("lower_case", lower_case)
        self.prompt = checked_lines("prompt", [prompt])[0]
        self.dimensions = dimensions and checks.whole_number("dimensions", dimensions, 1)

    @classmethod
    def _open(cls, checkpoint: Checkpoint) -> Self:
        options = embedding_options(checkpoint._pooling_files(), str(checkpoint._files.name))
        # Leaving the head out lets a checkpoint open even if fastseq lacks its head.
        is_optional = hasattr(family_of(checkpoint).config_class, "head")
        head = "none" if is_optional and not (checkpoint._adapter or checkpoint._is_own) else None
        return cls(*open_parts(checkpoint, head), **options)

    def _stage(self, staging: Path, **config: object) -> None:
        reopened = Embedder(
            self._model, self.tokenizer, **embedding_options(source_of(self._model).pooling, "the model")
        )
        if changed := [name for name, value in vars(reopened).items() if value != getattr(self, name)]:
            raise ValueError(f"this Embedder's {changed[0]} is not its checkpoint's, and a folder cannot store it")
        super()._stage(staging)

    def _inputs(self, lines: Iterable[str]) -> list[str]:
        """Returns the texts as the tokenizer gets them."""
        texts = [self.prompt + line for line in checked_lines("lines", lines)]
        return [text.lower() for text in texts] if self.lower_case else texts

    def embed(self, lines: Iterable[str]) -> Array:
        """Return the embeddings of N texts, as a float32 array of shape (N, D) in the same order.

        Texts of similar length are batched together, so one call for many texts is faster than many calls.
        """
        return self._vectors(encode_sequences(self.tokenizer, self._inputs(lines), self.max_length))

    def _vectors(self, sequences: Ragged) -> Array:
        def pooled(indices: Array) -> Array:
            ids = sequences.padded(indices)
            return _pooled(to_cpu(self._model.encode(ids, ids >= 0)), np.sum(ids >= 0, axis=1), self.pooling)

        vectors = run_in_batches(self._model, pooled, sequences, self._model.table.W.shape[1])
        if self.normalize:
            normalize_in_place(vectors)
        return vectors[:, : self.dimensions]  # sentence-transformers also cuts them after normalising

    def evaluate(
        self,
        rows: Rows,
        encoding: str = "utf-8",
        *,
        text_column: str | None = None,
        label_column: str | None = None,
        pair_column: str | None = None,
    ) -> RetrievalScore:
        """Measure how well a search by cosine finds the right texts.

        Each anchor looks for its positive among all the positives and negatives. If the texts have labels instead, each
        looks for one with its own label among all the others.

        Parameters
        ----------
        rows : str, path or iterable of dict
            The examples, in a format that `finetune` reads.
        encoding : str, default "utf-8"
            The encoding of the file.
        text_column, label_column, pair_column : str, optional
            The columns of the texts or anchors, of the labels, and of the positives. By default, they are those used in
            fine-tuning, or are guessed from their names.

        Returns
        -------
        named tuple
            It has `recall_at_1`, `recall_at_5`, `recall_at_10` and the mean reciprocal rank `mrr`, from 0 to 1. It also
            has the numbers of queries, `rows`, and of `candidates`.
        """
        records = list(read_records(rows, encoding))
        columns = embedding_columns(records[0], text_column, label_column, pair_column, self._saved.get("data", {}))
        if not isinstance(columns, AnchorColumns):
            labels = [label_of(record, columns.label) for record in records]
            return label_score(self.embed(map(columns.text_of, records)), labels)
        index_of: dict[str, int] = {}
        found = (self._inputs(texts) for record in records for texts in columns.texts_of(record))
        pairs = [[index_of.setdefault(text, len(index_of)) for text in texts] for texts in found]
        return pair_score(self._vectors(encode_sequences(self.tokenizer, list(index_of), self.max_length)), pairs)
