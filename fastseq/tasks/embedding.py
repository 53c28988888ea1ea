"""Text embeddings from an encoder, pooled as the checkpoint's sentence-transformers files specify."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.data.batches import cuts
from fastseq.data.lines import checked_lines
from fastseq.files import StrPath
from fastseq.generation.decoding import LONGEST
from fastseq.io import hub
from fastseq.io.checkpoint import Checkpoint
from fastseq.models.registry import family_of
from fastseq.tasks.classification.classifier import TOKENS_PER_BATCH, encode_sequences
from fastseq.tasks.model_kinds import check_reads_text, is_encoder
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.steps import inferring
from fastseq.weights.moving import Device, mover
from fastseq.weights.quantizing import Weights

Pooling = Literal["mean", "cls", "max", "last"]
POOLING_KEYS: dict[str, Pooling] = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max", "lasttoken": "last"}


class EmbeddingOptions(NamedTuple):
    pooling: Pooling = "mean"
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False


def _pooling_of(files: hub.ModelFiles, folder: str) -> Pooling:
    config = hub.read_json(files.get(f"{folder}/{hub.CONFIG}"))
    modes = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    modes = modes or np.ravel(config.get("pooling_mode") or "mean").tolist()
    found: Any = POOLING_KEYS.get(modes[0], modes[0])
    if len(modes) > 1 or found not in get_args(Pooling):
        raise ValueError(f"{files.name} pools by {' and '.join(map(str, modes))}, which fastseq does not support")
    return found


def read_embedding_options(files: hub.ModelFiles) -> EmbeddingOptions:
    """Reads the checkpoint's embedding options. The default is mean pooling, as in sentence-transformers."""
    options = files.json("sentence_bert_config.json")
    recipe = EmbeddingOptions(max_length=options.get("max_seq_length"), lower_case=bool(options.get("do_lower_case")))
    path = files.find("modules.json")
    for module in [] if path is None else hub.read_json(path, list):
        kind = str(module.get("type")).rpartition(".")[2] if isinstance(module, dict) else None
        if kind == "Pooling" and hub.HUB_NAME.fullmatch(str(module.get("path"))):
            recipe = recipe._replace(pooling=_pooling_of(files, module["path"]))
        elif kind == "Normalize":
            recipe = recipe._replace(normalize=True)
        elif kind != "Transformer":
            raise ValueError(f"{files.name} has the module {kind} in its modules.json, which fastseq does not support")
    return recipe


def _pooled(hs: Array, lengths: Array, pooling: Pooling) -> Array:
    """Pools hidden states hs (N, T, D), which are zero at padding, into vectors (N, D)."""
    if pooling == "mean":
        return hs.sum(axis=1) / lengths[:, None].astype(hs.dtype)
    if pooling == "max":
        return hs.max(axis=1, where=(np.arange(hs.shape[1]) < lengths[:, None])[..., None], initial=-np.inf)
    return hs[np.arange(len(hs)), 0 if pooling == "cls" else lengths - 1]


class Embedder:
    """An encoder and its `Tokenizer`. Texts are truncated to `max_length` tokens."""

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer,
        pooling: Pooling = "mean",
        normalize: bool = False,
        max_length: int | None = None,
        lower_case: bool = False,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.pooling = checks.choice("pooling", pooling, get_args(Pooling))
        self.normalize = checks.flag("normalize", normalize)
        limit = model.max_len or LONGEST
        self.max_length = min(checks.whole_number("max_length", max_length or limit, 2), limit)
        self.lower_case = checks.flag("lower_case", lower_case)

    @classmethod
    def load(
        cls,
        name_or_folder: StrPath,
        device: Device = "cpu",
        *,
        revision: str | None = None,
        weights: Weights | None = None,
    ) -> Self:
        """Loads a checkpoint by its folder or Hugging Face name, with its own pooling and normalisation."""
        move = mover(device)
        files = hub.ModelFiles(name_or_folder, revision)
        check_reads_text(files)
        if not is_encoder(files):
            raise ValueError(f"{files.name} is not an encoder, so it cannot embed texts")
        recipe = read_embedding_options(files)
        checkpoint = Checkpoint(files, weights=weights)
        head = "none" if checkpoint._adapter is None else None
        model = family_of(checkpoint).from_pretrained(checkpoint, head)
        return cls(move(model), Tokenizer.from_pretrained(files), *recipe)

    def embed(self, lines: Iterable[str]) -> Array:
        """Returns float32 (N, D) in the order of the lines. Lines of similar length are batched together."""
        lines = [line.strip().lower() if self.lower_case else line.strip() for line in checked_lines("lines", lines)]
        sequences = encode_sequences(self.tokenizer, lines, self.max_length)
        order = np.argsort(sequences.lengths, kind="stable")
        vectors = np.empty((len(lines), self.model.table.W.shape[1]), np.float32)
        with inferring(self.model):
            for chosen in (order[cut] for cut in cuts(sequences.lengths[order], TOKENS_PER_BATCH)):
                ids = sequences.padded(chosen)
                vectors[chosen] = _pooled(
                    to_cpu(self.model.encode(ids, ids >= 0)), sequences.lengths[chosen], self.pooling
                )
        if not np.isfinite(vectors).all():
            raise FloatingPointError("the model's hidden states contain NaN or inf")
        if self.normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model}, pooling={self.pooling!r}, normalize={self.normalize})"
