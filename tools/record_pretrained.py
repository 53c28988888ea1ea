"""Writes the tiny random checkpoints in tests/fixtures/pretrained, and what `transformers` computes from them.

python tools/record_pretrained.py [NAME ...]
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

FOLDER = Path(__file__).parent.parent / "tests" / "fixtures" / "pretrained"
IDS = torch.tensor([[2, 7, 1, 8, 3, 9], [2, 8, 4, 3, 0, 0]])
MASK, TYPES = (IDS > 0).long(), torch.tensor([[0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 0, 0]])
SIZES = {"vocab_size": 11, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
SIZES |= {"max_position_embeddings": 7}
DECODER = SIZES | {"intermediate_size": 12, "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 0.01}
ENCODER = SIZES | {"intermediate_size": 12, "num_labels": 3}
ROBERTA = ENCODER | {"max_position_embeddings": 9, "type_vocab_size": 1}  # its padding is 1, which IDS has too
DISTILBERT = SIZES | {"hidden_dim": 12, "num_labels": 3}
LLAMA3 = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
T5 = {"vocab_size": 11, "d_model": 8, "num_heads": 2, "d_kv": 3, "num_layers": 2, "num_decoder_layers": 3, "d_ff": 12}
T5 |= {"relative_attention_num_buckets": 6, "relative_attention_max_distance": 5, "decoder_start_token_id": 0}
XLNET = {"vocab_size": 11, "d_model": 8, "n_head": 2, "n_layer": 2, "d_inner": 12, "num_labels": 3}
WINDOW = DECODER | {"sliding_window": 3}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True}
GEMMA = WINDOW | {"head_dim": 4, "query_pre_attn_scalar": 3, "sliding_window_pattern": 2, "rope_theta": 30.0}
GEMMA |= {"rope_local_base_freq": 5.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
MODERNBERT = ENCODER | {"local_attention": 4, "global_rope_theta": 30.0, "local_rope_theta": 5.0}
MODERNBERT |= dict.fromkeys([f"{name}_token_id" for name in ("pad", "bos", "eos", "cls", "sep")], 0)
BIASES = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
BIASES |= {"classifier_activation": "silu", "attention_dropout": 0.1, "mlp_dropout": 0.1}
BART = {"vocab_size": 11, "d_model": 8, "encoder_layers": 1, "decoder_layers": 2, "max_position_embeddings": 16}
BART |= {f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in [("attention_heads", 2), ("ffn_dim", 12)]}
BART |= {"pad_token_id": 0, "eos_token_id": 3, "decoder_start_token_id": 3, "forced_eos_token_id": None}
SUMMARY = {"min_length": 6, "no_repeat_ngram_size": 2, "forced_bos_token_id": 2, "forced_eos_token_id": 3}
BEAMS = {"num_beams": 3, "length_penalty": 2.0}
SEARCHES = [
    {"num_beams": 1, "max_length": 9} | SUMMARY,
    BEAMS | SUMMARY | {"max_length": 8},
    BEAMS | SUMMARY | {"max_length": 12, "num_beams": 30, "early_stopping": True},
    BEAMS | {"max_length": 15, "min_new_tokens": 3, "no_repeat_ngram_size": 3, "early_stopping": True},
    *(BEAMS | SUMMARY | {"max_length": 15, "early_stopping": rule} for rule in (True, False, "never")),
]
TARGETS = torch.tensor([[0, 5, 3, 9, 2, 4, 1], [0, 6, 1, 0, 0, 0, 0]])
ORDER = torch.tensor([[0, 2, 0, 0, 1, 3], [3, 0, 1, 2, 0, 0]])
CHECKPOINTS = {
    "gpt2": ("GPT2LMHeadModel", SIZES | {"n_inner": 12, "bos_token_id": 10, "eos_token_id": 10}),
    "masked": ("BertForMaskedLM", ENCODER),
    "token": ("BertForTokenClassification", ENCODER),
    "sequence": ("BertForSequenceClassification", ENCODER),
    "llama": (
        "LlamaForCausalLM",
        DECODER | {"head_dim": 8, "rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0, **LLAMA3}},
    ),
    "llama_linear": (
        "LlamaForCausalLM",
        DECODER
        | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
        | {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 3.0}},
    ),
    "qwen2": ("Qwen2ForCausalLM", DECODER | {"tie_word_embeddings": True, "eos_token_id": [4, 5]}),
    "qwen3": ("Qwen3ForCausalLM", DECODER | {"head_dim": 4}),
    "mistral": ("MistralForCausalLM", WINDOW),
    "qwen2_window": ("Qwen2ForCausalLM", QWEN_WINDOW | {"max_window_layers": 1}),
    "qwen3_window": (
        "Qwen3ForCausalLM",
        QWEN_WINDOW | {"head_dim": 4, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "gemma3": ("Gemma3ForCausalLM", GEMMA),
    "modernbert_masked": ("ModernBertForMaskedLM", MODERNBERT),
    "modernbert_sequence": ("ModernBertForSequenceClassification", MODERNBERT | {"classifier_pooling": "mean"}),
    "modernbert_token": ("ModernBertForTokenClassification", MODERNBERT | BIASES),
    "roberta_masked": ("RobertaForMaskedLM", ROBERTA | {"hidden_act": "relu"}),
    "xlm_roberta_sequence": ("XLMRobertaForSequenceClassification", ROBERTA),
    "distilbert_masked": ("DistilBertForMaskedLM", DISTILBERT),
    "distilbert_sequence": ("DistilBertForSequenceClassification", DISTILBERT),
    "mpnet_masked": ("MPNetForMaskedLM", ROBERTA),
    "mpnet_sequence": ("MPNetForSequenceClassification", ROBERTA),
    "t5": ("T5ForConditionalGeneration", T5),
    "t5_gated": ("T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": ("BartForConditionalGeneration", BART | {"scale_embedding": True, "activation_dropout": 0.1}),
    "bart_sequence": ("BartForSequenceClassification", BART | {"max_position_embeddings": 7}),
    "xlnet_masked": ("XLNetLMHeadModel", XLNET | {"clamp_len": 6}),
    "xlnet_sequence": ("XLNetForSequenceClassification", XLNET),
    "xlnet_token": ("XLNetForTokenClassification", XLNET),
    "distilbert_answers": ("DistilBertForQuestionAnswering", DISTILBERT | {"num_labels": 2}),
}


def labels_for(class_name: str) -> torch.Tensor:
    if class_name.endswith("SequenceClassification"):
        return torch.tensor([2, 0])
    if class_name.endswith(("CausalLM", "LMHeadModel")):
        return IDS.masked_fill(IDS == 0, -100)
    return torch.tensor([[-100, 1, 2, -100, 0, 1], [2, -100, 0, 1, -100, -100]])


def permuted(model: Any) -> dict[str, Any]:
    """XLNet's arguments for ORDER, after a first call that fills a memory of 4 steps."""
    memory = [states[-4:] for states in model(IDS.flip(1), use_mems=True).mems]
    hidden = (ORDER[:, None] > 0) & (ORDER[:, None] >= ORDER[..., None])
    steps = ORDER.nonzero()[:, 1].reshape(2, -1)
    mapping = torch.nn.functional.one_hot(steps, IDS.shape[1]).float()
    return {"mems": memory, "perm_mask": hidden.float(), "target_mapping": mapping, "labels": IDS.gather(1, steps)}


def record_searches(model: Any, path: Path) -> None:
    """Each search's settings, and its outputs without the start id and the padding."""
    sources = torch.randint(1, 11, (6, 5))
    lines = []
    for config in SEARCHES:
        found = model.generate(sources, **config, return_dict_in_generate=True, output_scores=True)
        outputs = [ids[: ids.index(3) + 1] if 3 in ids else ids for ids in found.sequences[:, 1:].tolist()]
        scores = [round(x, 6) for x in getattr(found, "sequences_scores", torch.empty(0)).tolist()]
        lines.append(json.dumps({"config": config, "sources": sources.tolist(), "outputs": outputs, "scores": scores}))
    path.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def record(name: str) -> None:
    class_name, settings = CHECKPOINTS[name]
    kind = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval()
    if name == "t5_gated":  # as in Flan-T5, though transformers ties every new T5
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    if name == "bart":  # fastseq trains this bias; EOS must be likely enough for the searches to end
        model.final_logits_bias = torch.nn.Parameter(2.0 * (torch.arange(11) == 3)[None])
    for param in model.parameters():
        param.data += 0.5 * torch.randn_like(param)  # wide enough to tell the two forms of GELU apart
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None  # with which a row would not get its gradient
    if name == "llama":  # as large checkpoints come
        model.bfloat16().save_pretrained(FOLDER / name, max_shard_size="4KB")
        model = kind.from_pretrained(FOLDER / name, dtype=torch.float32)
    else:
        model.save_pretrained(FOLDER / name)

    has_types = class_name.startswith(("Bert", "XLNet"))
    inputs = {"attention_mask": MASK, "labels": labels_for(class_name)} | (
        {"token_type_ids": TYPES} if has_types else {}
    )
    results = {"ids": IDS, "mask": MASK, "types": TYPES * has_types}
    if name.startswith("t5"):
        inputs["labels"] = TARGETS.masked_fill(TARGETS == 0, -100)[:, 1:].contiguous()
        results["targets"] = TARGETS
    elif name == "bart":
        results["targets"] = targets = TARGETS.index_fill(1, torch.tensor(0), 3)
        inputs["labels"] = targets.masked_fill(targets == 0, -100)[:, 1:].contiguous()
        record_searches(model, FOLDER / name / "searches.json")
    elif name == "bart_sequence":  # each sequence must end with EOS, and have as many as the others
        inputs["input_ids"] = torch.tensor([[2, 7, 3, 3, 9, 3], [2, 3, 3, 3, 0, 0]])
    elif name == "xlnet_masked":
        inputs |= permuted(model)
        results["order"] = ORDER
    elif name == "xlnet_sequence":  # which reads the last step, and so is padded on the left
        inputs |= {"input_ids": IDS.flip(1), "attention_mask": MASK.flip(1)}
    inputs.setdefault("input_ids", IDS)
    results |= {"ids": inputs["input_ids"], "mask": inputs["attention_mask"], "labels": inputs["labels"]}
    if class_name.endswith("QuestionAnswering"):
        results["states"] = model.base_model(IDS, MASK).last_hidden_state
    else:
        out = model(**inputs)
        out.loss.backward()
        results |= {"scores": out.logits, "loss": out.loss}
        grads = {key: torch.zeros_like(x) if x.grad is None else x.grad for key, x in model.named_parameters()}
        results |= {f"gradient of {key}": grad for key, grad in grads.items()}
    save_file(
        {key: x.detach().clone().contiguous() for key, x in results.items()}, FOLDER / name / "results.safetensors"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKPOINTS:
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        record(name)
