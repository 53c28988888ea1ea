"""Writes the tiny random checkpoints in tests/fixtures/pretrained, and what `transformers` computes from them.

python tools/record_pretrained.py
"""

from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

FOLDER = Path(__file__).parent.parent / "tests" / "fixtures" / "pretrained"
IDS = torch.tensor([[2, 7, 1, 8, 3, 9], [2, 8, 4, 3, 0, 0]])
MASK, TYPES = (IDS > 0).long(), torch.tensor([[0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 0, 0]])


def record(name: str, kind: type, config: transformers.PretrainedConfig, labels: torch.Tensor) -> None:
    model = kind(config).eval()
    for param in model.parameters():
        param.data += 0.5 * torch.randn_like(param)  # wide enough to tell the two forms of GELU apart
    model.save_pretrained(FOLDER / name)
    (FOLDER / name / "generation_config.json").unlink(missing_ok=True)
    out = model(IDS, attention_mask=MASK, labels=labels, **({} if name == "gpt2" else {"token_type_ids": TYPES}))
    out.loss.backward()
    results = {"scores": out.logits, "loss": out.loss, "dwords": model.get_input_embeddings().weight.grad}
    inputs = {"ids": IDS, "mask": MASK, "types": TYPES, "labels": labels}
    save_file({key: x.detach().clone() for key, x in (inputs | results).items()}, FOLDER / name / "results.safetensors")


def main() -> None:
    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    sizes |= {"max_position_embeddings": 7}
    gpt2 = transformers.GPT2Config(**sizes, n_inner=12, bos_token_id=10, eos_token_id=10)
    record("gpt2", transformers.GPT2LMHeadModel, gpt2, IDS.masked_fill(IDS == 0, -100))
    by_token = torch.tensor([[-100, 1, 2, -100, 0, 1], [2, -100, 0, 1, -100, -100]])
    for name, kind, labels in [
        ("masked", transformers.BertForMaskedLM, by_token),
        ("token", transformers.BertForTokenClassification, by_token),
        ("sequence", transformers.BertForSequenceClassification, torch.tensor([2, 0])),
    ]:
        record(name, kind, transformers.BertConfig(**sizes, intermediate_size=12, num_labels=3), labels)


if __name__ == "__main__":
    main()
