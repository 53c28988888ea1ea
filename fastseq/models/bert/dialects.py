"""The names that BERT and its relatives give their hyperparameters and their tensors."""

from typing import Any, NamedTuple

from fastseq.models.bases.pretrained_encoder import HeadNames


class Dialect(NamedTuple):
    """Each dict goes from a checkpoint's names to ours."""

    prefix: str  # of the tensors below the head, if there is a head
    config_keys: dict[str, str]
    defaults: dict[str, Any]  # for the keys that a config leaves out
    blocks: str
    qkv: list[str]  # which lie side by side in ours
    block_parts: dict[str, str]
    heads: HeadNames
    second_keys: dict[str, str]  # other names that transformers reads


BERT_HEADS = {
    "masked": {
        "cls.predictions.transform.dense": "head_layer.layers.0",
        "cls.predictions.transform.LayerNorm": "head_layer.layers.2",
    },
    "sequence": {"classifier": "output_layer", "bert.pooler.dense": "head_layer.layers.0"},
    "token": {"classifier": "output_layer"},
    "none": {},
}
ROBERTA_HEADS = BERT_HEADS | {
    "masked": {"lm_head.dense": "head_layer.layers.0", "lm_head.layer_norm": "head_layer.layers.2"},
    "sequence": {"classifier.out_proj": "output_layer", "classifier.dense": "head_layer.layers.1"},
}
DISTILBERT_HEADS = BERT_HEADS | {
    "masked": {"vocab_transform": "head_layer.layers.0", "vocab_layer_norm": "head_layer.layers.2"},
    "sequence": {"classifier": "output_layer", "pre_classifier": "head_layer.layers.0"},
}
BERT = Dialect(
    prefix="bert.",
    config_keys={
        "vocab_size": "vocab_size",
        "hidden_size": "d_model",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
        "intermediate_size": "d_ff",
        "max_position_embeddings": "max_len",
        "type_vocab_size": "n_types",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "classifier_dropout": "head_dropout",
        "hidden_act": "activation",
        "layer_norm_eps": "eps",
    },
    defaults={
        "vocab_size": 30522,
        "d_model": 768,
        "n_heads": 12,
        "n_layers": 12,
        "d_ff": 3072,
        "max_len": 512,
        "attention_dropout": 0.1,
    },
    blocks="encoder.layer",
    qkv=["attention.self.query", "attention.self.key", "attention.self.value"],
    block_parts={
        "attention.output.dense": "attention.out_proj",
        "attention.output.LayerNorm": "norms.0",
        "intermediate.dense": "feed_forward.up",
        "output.dense": "feed_forward.down",
        "output.LayerNorm": "norms.1",
    },
    heads=HeadNames(["Bert"], BERT_HEADS, "cls.predictions.decoder", "cls.predictions.bias", has_pooler=True),
    second_keys={},
)
ROBERTA = BERT._replace(
    prefix="roberta.",
    config_keys=BERT.config_keys | {"pad_token_id": "pad_id"},
    defaults=BERT.defaults | {"vocab_size": 50265, "pad_id": 1},
    # Checkpoints of one RoBERTa often name the other's class.
    heads=HeadNames(["Roberta", "XLMRoberta"], ROBERTA_HEADS, "lm_head.decoder", "lm_head.bias", has_pooler=True),
)
DISTILBERT = Dialect(
    prefix="distilbert.",
    config_keys={
        "vocab_size": "vocab_size",
        "dim": "d_model",
        "n_heads": "n_heads",
        "n_layers": "n_layers",
        "hidden_dim": "d_ff",
        "max_position_embeddings": "max_len",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "seq_classif_dropout": "head_dropout",
        "activation": "activation",
    },
    second_keys={"hidden_size": "d_model", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"},
    defaults=BERT.defaults | {"n_layers": 6, "head_dropout": 0.2},
    blocks="transformer.layer",
    qkv=["attention.q_lin", "attention.k_lin", "attention.v_lin"],
    block_parts={
        "attention.out_lin": "attention.out_proj",
        "sa_layer_norm": "norms.0",
        "ffn.lin1": "feed_forward.up",
        "ffn.lin2": "feed_forward.down",
        "output_layer_norm": "norms.1",
    },
    heads=HeadNames(["DistilBert"], DISTILBERT_HEADS, "vocab_projector", "vocab_projector.bias", has_pooler=False),
)
DIALECTS = {  # by model type
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA._replace(heads=ROBERTA.heads._replace(class_names=["XLMRoberta", "Roberta"])),
    "distilbert": DISTILBERT,
}
