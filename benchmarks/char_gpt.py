"""Trains the `char` preset on tiny Shakespeare in fastseq and in PyTorch, each in a process of its own.

    python -m benchmarks.char_gpt

All get the same first weights, batches, schedule and optimizer. Only the steps are timed, without the first, in which
`torch.compile` compiles. The loss is over the whole of the last tenth of the text.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import fastseq
from fastseq.data.running_text import mapped_ids, read_chunks
from fastseq.tasks.language.presets import PRESETS
from fastseq.tokenizer.vocabularies import train_on_running_text
from fastseq.training.settings import OptimizerSettings, changed

LIBRARIES = "fastseq", "torch", "torch.compile"
RECIPE = changed(PRESETS["laptop"], PRESETS["char"])
Trainer = tuple[Callable[[Any, Any, float], None], Callable[[Any, Any], float]]  # one step, and the loss alone


def with_fastseq(model: Any) -> Trainer:
    optimizer = OptimizerSettings(**RECIPE["optimizer"]).build(model)

    def step(xs: Any, ts: Any, lr: float) -> None:
        model.forward(xs, ts)
        model.backward()
        fastseq.clip_grads(model.grads, RECIPE["training"]["max_grad"])
        optimizer.lr = lr
        optimizer.update(model.params, model.grads)

    return step, lambda xs, ts: float(model.forward(xs, ts, train_flg=False))


def with_torch(model: Any, compiled: bool) -> Trainer:
    import torch
    from torch.nn import functional

    params = [torch.tensor(param, requires_grad=True) for param in model.params]
    words, positions, *rest = params
    heads, D, rule = RECIPE["model"]["n_heads"], words.shape[1], RECIPE["optimizer"]

    def loss(xs: Any, ts: Any) -> Any:
        N, T = xs.shape
        x = (functional.embedding(xs, words) + positions[:T]).view(N * T, D)
        for first in range(0, len(rest) - 2, 12):
            Wqkv, bqkv, Wo, bo, gamma1, beta1, W1, b1, W2, b2, gamma2, beta2 = rest[first : first + 12]
            qkv = torch.addmm(bqkv, functional.layer_norm(x, (D,), gamma1, beta1), Wqkv)
            q, k, v = (part.view(N, T, heads, -1).transpose(1, 2) for part in qkv.split(D, dim=1))
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + torch.addmm(bo, mixed.transpose(1, 2).reshape(N * T, D), Wo)
            inner = torch.addmm(b1, functional.layer_norm(x, (D,), gamma2, beta2), W1)
            x = x + torch.addmm(b2, functional.gelu(inner, approximate="tanh"), W2)
        scores = functional.layer_norm(x, (D,), *rest[-2:]) @ words.T
        return functional.cross_entropy(scores, ts.view(-1), ignore_index=-1)

    groups = [
        {
            "params": [param for param in params if (param.ndim > 1) == decayed],
            "weight_decay": rule["weight_decay"] * decayed,
        }
        for decayed in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(rule["beta1"], rule["beta2"]), eps=rule["eps"], fused=True)
    training_loss = torch.compile(loss) if compiled else loss

    def step(xs: Any, ts: Any, lr: float) -> None:
        optimizer.zero_grad()
        training_loss(torch.from_numpy(xs), torch.from_numpy(ts)).backward()
        torch.nn.utils.clip_grad_norm_(params, RECIPE["training"]["max_grad"], foreach=True)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()

    return step, lambda xs, ts: loss(torch.from_numpy(xs), torch.from_numpy(ts)).item()


def train(library: str, steps: int) -> None:
    path, text = fastseq.datasets.tiny_shakespeare(), RECIPE["text"]
    tokenizer = train_on_running_text(read_chunks(path), "char", text["vocab_size"])
    ids = np.array(mapped_ids(read_chunks(path), tokenizer))
    batches, valid = (
        fastseq.TextBatches(part, text["batch_size"], text["time_size"], shuffle=True)
        for part in np.split(ids, [len(ids) - len(ids) // 10])
    )
    np.random.seed(0)
    sizes = {name: RECIPE["model"][name] for name in ("d_model", "n_heads", "n_layers", "d_ff", "dropout")}
    model = fastseq.GPT(len(tokenizer), max_len=text["time_size"], **sizes)
    step, loss = with_fastseq(model) if library == "fastseq" else with_torch(model, library == "torch.compile")
    seconds = []
    for i in range(steps):
        xs, ts = batches(i // len(batches))[i % len(batches)].inputs
        lr = RECIPE["optimizer"]["lr"] * fastseq.cosine_schedule(i + 1, RECIPE["training"]["warmup_steps"], steps)
        started = time.perf_counter()
        step(xs, ts, lr)
        seconds.append(time.perf_counter() - started)
    losses, tokens = zip(*((loss(*batch.inputs), batch.tokens) for batch in valid.once()), strict=True)
    print(f"{library:14} {sum(seconds[1:]):6.1f} s, validation loss {np.average(losses, weights=tokens):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--library", choices=LIBRARIES, help="only this one, in this process")
    parser.add_argument("--steps", type=int, default=RECIPE["training"]["max_steps"])
    args = parser.parse_args()
    if args.library:
        return train(args.library, args.steps)
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    for library in LIBRARIES:
        subprocess.run([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--library", library], env=env, check=True)


if __name__ == "__main__":
    main()
