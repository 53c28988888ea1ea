"""Writes the tiny random checkpoints in tests/fixtures/pretrained, and what `transformers` computes from them.

python tools/record_pretrained.py
"""

import shutil
from pathlib import Path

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
    "roberta_masked": ("RobertaForMaskedLM", ROBERTA | {"hidden_act": "relu"}),
    "xlm_roberta_sequence": ("XLMRobertaForSequenceClassification", ROBERTA),
    "distilbert_masked": ("DistilBertForMaskedLM", DISTILBERT),
    "distilbert_sequence": ("DistilBertForSequenceClassification", DISTILBERT),
    "distilbert_answers": ("DistilBertForQuestionAnswering", DISTILBERT | {"num_labels": 2}),
}


def labels_for(class_name: str) -> torch.Tensor:
    if class_name.endswith("SequenceClassification"):
        return torch.tensor([2, 0])
    if class_name.endswith(("CausalLM", "LMHeadModel")):
        return IDS.masked_fill(IDS == 0, -100)
    return torch.tensor([[-100, 1, 2, -100, 0, 1], [2, -100, 0, 1, -100, -100]])


def record(name: str) -> None:
    class_name, settings = CHECKPOINTS[name]
    kind = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval()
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

    types = TYPES if class_name.startswith("Bert") else 0 * TYPES
    inputs = {"attention_mask": MASK} | ({"token_type_ids": types} if class_name.startswith("Bert") else {})
    results = {"ids": IDS, "mask": MASK, "types": types, "labels": labels_for(class_name)}
    if class_name.endswith("QuestionAnswering"):
        results["states"] = model.base_model(IDS, **inputs).last_hidden_state
    else:
        out = model(IDS, **inputs, labels=results["labels"])
        out.loss.backward()
        results |= {"scores": out.logits, "loss": out.loss}
        results |= {f"gradient of {key}": param.grad for key, param in model.named_parameters()}
    save_file({key: x.detach().clone() for key, x in results.items()}, FOLDER / name / "results.safetensors")


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name in CHECKPOINTS:
        record(name)
