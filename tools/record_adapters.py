"""Has PEFT write tiny adapters over the tiny checkpoints, with its scores. It needs torch, transformers and peft.

python -m tools.record_adapters
"""

from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers

FIXTURES = Path("tests/fixtures")
IDS = [[3, 4, 5, 6, 7, 2]]
# For each checkpoint, the options of its adapter.
ADAPTERS: dict[str, dict[str, Any]] = {
    "qwen3": {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True},
    "gpt2": {"task_type": "CAUSAL_LM", "target_modules": "all-linear"},
    "xlm_roberta_sequence": {"task_type": "SEQ_CLS"},
}


def record(name: str, options: dict[str, Any]) -> None:
    torch.manual_seed(0)
    is_decoder = options["task_type"] == "CAUSAL_LM"
    kind = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModelForSequenceClassification
    base = kind.from_pretrained(FIXTURES / "pretrained" / name, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=3, **options)).eval()
    folder = FIXTURES / "adapters" / name
    with torch.no_grad():
        for param in model.parameters():
            param += 0.3 * torch.randn_like(param) * param.requires_grad
        model.save_pretrained(folder)
        np.save(folder / "scores.npy", model(torch.tensor(IDS)).logits.numpy())
    (folder / "README.md").unlink()


if __name__ == "__main__":
    for name, options in ADAPTERS.items():
        record(name, options)
