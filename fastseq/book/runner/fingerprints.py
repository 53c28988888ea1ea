"""The book's definitions that fastseq replaces: which module each is in, and how to tell that it is unedited.

Models that are not listed would gain nothing from being replaced, so they run as written on the fast layers.
"""

import ast
import functools
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import fastseq
from fastseq.book import korean, on_gpu

MODULES = {
    "common.functions": "sigmoid relu softmax cross_entropy_error",
    "common.layers": "MatMul Affine Softmax SoftmaxWithLoss Sigmoid SigmoidWithLoss Dropout Embedding",
    "common.time_layers": "RNN LSTM GRU TimeRNN TimeLSTM TimeGRU TimeBiLSTM TimeEmbedding TimeAffine TimeDropout "
    "TimeSoftmaxWithLoss TimeSigmoidWithLoss Simple_TimeAffine Simple_TimeSoftmaxWithLoss",
    "common.optimizer": "SGD Momentum Nesterov AdaGrad RMSprop Adam",
    "common.trainer": "Trainer RnnlmTrainer remove_duplicate",
    "common.base_model": "BaseModel",
    "common.util": "preprocess cos_similarity most_similar analogy normalize convert_one_hot create_co_matrix ppmi "
    "create_contexts_target to_cpu to_gpu clip_grads eval_perplexity eval_seq2seq",
    "ch04.negative_sampling_layer": "EmbeddingDot UnigramSampler NegativeSamplingLoss",
    "ch04.cbow": "CBOW",  # these two keep one gradient for each embedding matrix
    "ch04.skip_gram": "SkipGram",
    "ch06.rnnlm": "Rnnlm",  # these two fuse the output layer with the loss
    "ch06.better_rnnlm": "BetterRnnlm",
    "ch07.rnnlm_gen": "RnnlmGen BetterRnnlmGen",  # the book's versions fail on NumPy 2.4
    "ch08.attention_layer": "WeightSum AttentionWeight Attention TimeAttention",
}
MODULE_OF = {name: module for module, names in MODULES.items() for name in names.split()}

FINGERPRINTS_FILE = Path(__file__).with_suffix(".json")  # written by tools/record_fingerprints.py


def _outline(node: Any) -> Any:
    """Returns the syntax tree as nested lists. Empty fields are left out, since each Python version adds some."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = {name: _outline(value) for name, value in ast.iter_fields(node) if name != "type_comment"}
        return [type(node).__name__, sorted((name, value) for name, value in fields.items() if value)]
    if isinstance(node, list):
        return [_outline(x) for x in node if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))]
    return node


def fingerprint(definition: ast.AST) -> str:
    """Hashes a definition. The hash does not depend on comments, docstrings, layout or the Python version."""
    return hashlib.sha256(json.dumps(_outline(definition)).encode()).hexdigest()[:20]


@functools.cache
def recorded() -> dict[str, dict[str, str]]:
    """Returns each name's fingerprint in the "japanese" edition, and in the "korean" edition if that differs."""
    return json.loads(FINGERPRINTS_FILE.read_bytes())


def edition_of(name: str, found: str) -> str | None:
    """Returns the edition that has this fingerprint, or None if the definition has been edited."""
    return next((edition for edition, known in recorded()[name].items() if known == found), None)


def replacement(name: str, edition: str) -> Any:
    if getattr(sys.modules.get("common.config"), "GPU", False) and isinstance(getattr(on_gpu, name, None), type):
        return getattr(on_gpu, name)
    return getattr(korean if edition == "korean" and hasattr(korean, name) else fastseq, name)


def is_in_book_module(name: str, path: Path) -> bool:
    """Whether a definition of this name, in this file, is meant to be the book's."""
    folder, stem = MODULE_OF[name].split(".")
    if folder == "common":
        return path.parent.name == folder
    return stem == path.stem or folder == path.parent.name
