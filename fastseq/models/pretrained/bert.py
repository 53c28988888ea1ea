"""BERT keeps every matrix as (outputs, inputs), the square ones too, and Q, K and V apart."""

from typing import Any

from fastseq.backends.contract import Array
from fastseq.files import StrPath
from fastseq.layers.fresh import Fresh
from fastseq.weights.checkpoint import Config, Tensors, tensors_of
from fastseq.weights.hub import MOST_LAYERS

CLASSIFIERS = {"BertForSequenceClassification": "sequence", "BertForTokenClassification": "token"}
SUPPORTED: dict[str, list[Any]] = {
    "architectures": [None, *([name] for name in ("BertModel", "BertForMaskedLM", "BertForPreTraining", *CLASSIFIERS))],
    "position_embedding_type": ["absolute"],
    "is_decoder": [False],
    "problem_type": [None, "single_label_classification", "regression"],
}
# Counters that older files kept, and the heads that were not asked for.
UNNEEDED = r"embeddings\.(position|token_type)_ids|(pooler\.dense|classifier|cls\.(predictions|seq_relationship))\..+"


def _options(config: Config) -> dict[str, Any]:
    dropout = config.ratio("hidden_dropout_prob", 0.1)
    return {
        "vocab_size": config.size("vocab_size", 30522),
        "d_model": config.size("hidden_size", 768),
        "n_heads": config.size("num_attention_heads", 12),
        "n_layers": config.size("num_hidden_layers", 12, MOST_LAYERS),
        "d_ff": config.size("intermediate_size", 3072),
        "max_len": config.size("max_position_embeddings", 512),
        "n_types": config.size("type_vocab_size", 2),
        "dropout": dropout,
        "attention_dropout": config.ratio("attention_probs_dropout_prob", 0.1),
        "head_dropout": config.ratio("classifier_dropout", dropout),
        "activation": config.activation("hidden_act", "gelu"),
        "eps": config.ratio("layer_norm_eps", 1e-12),
    }


def _saved_head(config: Config, tensors: Tensors) -> tuple[str, int | None]:
    """-> its kind, and its classes"""
    if kind := CLASSIFIERS.get(config.get("architectures", [""])[0]):
        return kind, (*tensors.shape("classifier.bias"), 1)[0]
    return "masked" if "cls.predictions.transform.dense.weight" in tensors else "none", None


def _fill_affine(tensors: Tensors, name: str, W: Array, b: Array) -> None:
    tensors.fill_layer(name, W.T, b)


def _fill_encoder(tensors: Tensors, model: Any) -> None:
    tables = {"word": model._input.table, "position": model._input.positions, "token_type": model._types}
    for name, table in tables.items():
        tensors.fill(f"embeddings.{name}_embeddings.weight", table.W)
    tensors.fill_layer("embeddings.LayerNorm", *model._norm.params)
    for i, block in enumerate(model.stack.blocks):
        layer, (Wqkv, bqkv, Wo, bo) = f"encoder.layer.{i}", block.attention.params
        for part, name in enumerate(("query", "key", "value")):
            columns = slice(part * len(bo), (part + 1) * len(bo))
            _fill_affine(tensors, f"{layer}.attention.self.{name}", Wqkv[:, columns], bqkv[columns])
        _fill_affine(tensors, f"{layer}.attention.output.dense", Wo, bo)
        tensors.fill_layer(f"{layer}.attention.output.LayerNorm", *block.norms[0].params)
        _fill_affine(tensors, f"{layer}.intermediate.dense", *block.feed_forward.params[:2])
        _fill_affine(tensors, f"{layer}.output.dense", *block.feed_forward.params[2:])
        tensors.fill_layer(f"{layer}.output.LayerNorm", *block.norms[1].params)


def _fill_head(tensors: Tensors, model: Any, saved: bool, fresh: Fresh) -> None:
    def fill_or_draw(name: str, layer: Any, present: bool) -> None:
        if present:
            _fill_affine(tensors, name, *layer.params)
        else:
            layer.params[0][...] = fresh.matrix(*layer.params[0].shape)

    head = model._head
    if model.head == "masked":
        fill_or_draw("cls.predictions.transform.dense", head.dense, saved)
        if saved:
            W, bias = head.table.params
            tensors.fill_layer("cls.predictions.transform.LayerNorm", *head.norm.params)
            tensors.fill("cls.predictions.bias", bias)
            tensors.check_tie("cls.predictions.decoder.weight", W)
            tensors.check_tie("cls.predictions.decoder.bias", bias)
    elif head is not None:
        fill_or_draw("classifier", head.output, saved)
        if head.pooler is not None:
            fill_or_draw("pooler.dense", head.pooler, saved or "pooler.dense.weight" in tensors)


def load(kind: Any, name: StrPath, head: str | None, n_classes: int | None) -> Any:
    config = Config(name, "bert", SUPPORTED)
    options = _options(config)
    D = options["d_model"]
    with tensors_of(name, "bert.") as tensors:
        for table, rows in ("word", "vocab_size"), ("position", "max_len"), ("token_type", "n_types"):
            tensors.require(f"embeddings.{table}_embeddings.weight", (options[rows], D))
        tensors.require(f"encoder.layer.{options['n_layers'] - 1}.output.dense.weight", (D, options["d_ff"]))
        saved_kind, saved_classes = saved = _saved_head(config, tensors)
        head = head or (saved_kind if n_classes is None or saved_classes else "sequence")
        n_classes = saved_classes if n_classes is None and head == saved_kind else n_classes
        model = kind(**options, head=head, n_classes=n_classes, init_std=0)
        _fill_encoder(tensors, model)
        _fill_head(tensors, model, (head, n_classes) == saved, Fresh(D, config.ratio("initializer_range", 0.02)))
        tensors.finish(UNNEEDED)
    return model
