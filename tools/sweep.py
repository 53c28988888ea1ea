"""Looks for cliffs: times each layer's two passes while one size varies, beside eager PyTorch and the book.

    python -m tools.sweep [LAYER ...]    # the book joins if BOOK_DIR is set

Each library runs in a process of its own, and they take turns at each size. It prints the sizes where a peer that takes
50 microseconds or more is over 10% faster, and exits with 1 if there are any.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from benchmarks import with_layers
from benchmarks.workloads import Data


class Sizes(NamedTuple):
    D: int = 128
    N: int = 16
    T: int = 32
    V: int = 2000


AXES = {
    "D": [16, 17, 33, 64, 100, 255, 513, 1024],
    "N": [1, 2, 3, 7, 32, 256],
    "T": [1, 2, 5, 129, 512, 2048],
    "V": [50, 333, 10000, 200000],
}
OF_THE_BOOK = "TimeEmbedding TimeAffine TimeRNN TimeLSTM TimeGRU TimeDropout TimeSoftmaxWithLoss TimeAttention"
OTHERS = "TimeAffineSoftmaxWithLoss ScaledDotProductAttention MultiHeadAttention FeedForward LayerNorm"
WITH_WORDS = "TimeEmbedding", "TimeSoftmaxWithLoss", "TimeAffineSoftmaxWithLoss"
GATES = {"TimeRNN": 1, "TimeLSTM": 4, "TimeGRU": 3}
SECONDS_EACH, SETTLING_SECONDS, TRIES = 0.05, 0.02, 8
SHORTEST, TOLERANCE = 50e-6, 1.1


def problem(name: str, sizes: Sizes) -> tuple[list[np.ndarray], list[Any], list[np.ndarray]]:
    """-> the weights, the constructor's other arguments, and the inputs"""
    (D, N, T, V), data = sizes, Data()

    def weights(*shapes: tuple[int, ...]) -> list[np.ndarray]:
        return [data.floats(*shape, scale=D**-0.5) for shape in shapes]

    xs, ids, G = data.floats(N, T, D), data.random.integers(0, V, (N, T)), GATES.get(name, 0)
    makers = {
        "TimeEmbedding": lambda: (weights((V, D)), [], [ids]),
        "TimeAffine": lambda: (weights((D, D), (D,)), [], [xs]),
        "TimeDropout": lambda: ([], [0.5], [xs]),
        "TimeSoftmaxWithLoss": lambda: ([], [], [data.floats(N, T, V), ids]),
        "TimeAttention": lambda: ([], [], [xs, data.floats(N, T, D, scale=D**-0.5)]),
        "TimeAffineSoftmaxWithLoss": lambda: (weights((D, V), (V,)), [], [xs, ids]),
        "ScaledDotProductAttention": lambda: ([], [True], list(data.floats(3, N, 1, T, D))),
        "MultiHeadAttention": lambda: (weights((D, 3 * D), (3 * D,), (D, D), (D,)), [1 if D % 4 else 4], [xs]),
        "FeedForward": lambda: (weights((D, 4 * D), (4 * D,), (4 * D, D), (D,)), ["relu"], [xs]),
        "LayerNorm": lambda: (weights((D,), (D,)), [], [xs]),
    }
    return (weights((D, G * D), (D, G * D), (G * D,)), [], [xs]) if G else makers[name]()


def layer_step(name: str, sizes: Sizes) -> Callable[[], Any]:
    weights, options, inputs = problem(name, sizes)
    layer = getattr(with_layers.library, name)(*weights, *options)
    out = layer.forward(*inputs)
    dout = np.ones_like(out) if np.ndim(out) else 1
    return lambda: (layer.forward(*inputs), layer.backward(dout))


def torch_step(name: str, sizes: Sizes) -> Callable[[], Any]:
    import torch
    from torch.nn import functional as f

    weights, options, inputs = problem(name, sizes)
    weights = [x if name == "TimeEmbedding" else x.T.copy() for x in weights]
    W, xs = ([torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays] for arrays in (weights, inputs))
    if name in GATES:
        cell = getattr(torch.nn, name.removeprefix("Time"))(sizes.D, sizes.D, batch_first=True)
        W = list(cell.parameters())

    def heads() -> Any:
        parts = f.linear(xs[0], *W[:2]).unflatten(2, (3, options[0], -1)).permute(2, 0, 3, 1, 4)
        return f.linear(f.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2), *W[2:])

    forward = {
        "TimeEmbedding": lambda: f.embedding(xs[0], W[0]),
        "TimeAffine": lambda: f.linear(xs[0], *W),
        "TimeDropout": lambda: f.dropout(xs[0], *options),
        "TimeSoftmaxWithLoss": lambda: f.cross_entropy(xs[0].flatten(0, 1), xs[1].flatten()),
        "TimeAttention": lambda: (xs[1] @ xs[0].mT).softmax(2) @ xs[0],
        "TimeAffineSoftmaxWithLoss": lambda: f.cross_entropy(f.linear(xs[0].flatten(0, 1), *W), xs[1].flatten()),
        "ScaledDotProductAttention": lambda: f.scaled_dot_product_attention(*xs, is_causal=True),
        "MultiHeadAttention": heads,
        "FeedForward": lambda: f.linear(f.linear(xs[0], *W[:2]).relu(), *W[2:]),
        "LayerNorm": lambda: f.layer_norm(xs[0], (sizes.D,), *W),
    }.get(name, lambda: cell(xs[0])[0])
    leaves, dout = [x for x in (*W, *xs) if x.requires_grad], torch.ones_like(forward())
    return lambda: torch.autograd.grad(forward(), leaves, dout)


def settle() -> None:
    """Waits until this process's idle threads stop spinning, which takes OpenBLAS over a tenth of a second."""
    while True:
        used = time.process_time()
        time.sleep(SETTLING_SECONDS)
        if time.process_time() - used < SETTLING_SECONDS / 10:
            return


def serve(library: str) -> None:
    """Answers each line of a name and its sizes with the median seconds."""
    if library == "book":
        with_layers.use_the_book()
    for line in sys.stdin:
        name, *sizes = line.split()
        step, seconds = (torch_step if library == "torch" else layer_step)(name, Sizes(*map(int, sizes))), []
        while sum(seconds) < SECONDS_EACH or (len(seconds) < 3 and sum(seconds) < 1):
            started = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - started)
        settle()
        print(sorted(seconds)[(len(seconds) - 1) // 2], flush=True)


def points(names: list[str]) -> Iterator[tuple[str, Sizes]]:
    for name in names:
        for axis, values in AXES.items():
            if (axis != "V" or name in WITH_WORDS) and (axis, name) != ("D", "TimeSoftmaxWithLoss"):
                yield from ((name, Sizes()._replace(**{axis: value})) for value in values)


def main(names: list[str]) -> None:
    with ExitStack() as running:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = {
            library: running.enter_context(subprocess.Popen([sys.executable, "-m", __spec__.name, library], **pipes))
            for library in ["fastseq", "torch", *["book"] * ("BOOK_DIR" in os.environ)]
        }

        def timed(library: str, name: str, sizes: Sizes) -> float:
            print(name, *sizes, file=workers[library].stdin, flush=True)
            return float(workers[library].stdout.readline())

        ratios, cliffs = [], 0
        for name, sizes in points(names):
            # The book's embedding makes a whole table for each step, which at the far sizes takes minutes.
            with_book = name in OF_THE_BOOK.split() and sizes.V <= 10000 and sizes.T <= 512
            best = {library: np.inf for library in workers if library != "book" or with_book}
            for _ in range(TRIES):  # a busy moment must not pass for a cliff
                best = {library: min(seconds, timed(library, name, sizes)) for library, seconds in best.items()}
                peer = min((x for library, x in best.items() if library != "fastseq" and x >= SHORTEST), default=np.inf)
                if best["fastseq"] <= TOLERANCE * peer:
                    break
            else:
                cliffs += 1
                print(name, sizes, *(f"{library} {1e6 * x:,.0f} us" for library, x in best.items()), flush=True)
            ratios.append(peer / best["fastseq"])
    print(
        f"{cliffs} cliffs in {len(ratios)} sizes; the median speed-up over the faster peer is {np.median(ratios):.1f}x"
    )
    sys.exit(cliffs > 0)


if __name__ == "__main__":
    arguments = sys.argv[1:]
    if arguments in (["fastseq"], ["torch"], ["book"]):
        serve(*arguments)
    else:
        main(arguments or f"{OF_THE_BOOK} {OTHERS}".split())
