"""A public layer at random sizes, on random and often spoiled input, against the reference backend.

python -m tests.layers.arbitrary COUNT [FIRST_SEED]    # many more cases than the tests run
"""

import inspect
import sys
import traceback

import numpy as np

import fastseq
from fastseq import backends
from fastseq.backends.cpu import isa
from tests.backends.guarded import guarded
from tests.layers.catalog import EXAMPLES, both_passes, examples
from tests.layers.layouts import DISGUISES
from tests.seeds import run_seeds

# Around the widths of the vectors and the tiles.
SIZES = [0, *[1, 2, 3, 4, 5, 6, 7] * 5, 8, 9, 13, 15, 16, 17, 31, 33, 63, 64, 65, 129]
OTHER_TYPES = [np.float16, np.float64, np.longdouble, np.int8, np.uint8, np.int32, np.uint64, bool, np.complex64]
NOT_FINITE = [np.nan, np.inf, -np.inf, 3e38]  # the last overflows on the way
WILD_IDS = [-1, -2, -1000, 1000, 2**31, 2**63 - 1, -(2**63)]


def draw_example(name, choose, data):
    N, T, S, D, H, V = (choose.choice(SIZES) for _ in range(6))
    N, heads = min(N, 1 + 300 // max(T, 1)), choose.choice([1, 1, 2, 3])
    if name == "TimeAffineSoftmaxWithLoss" and choose.random() < 0.3:
        V += 2048  # where the loss is tiled
    D, V = D * choose.choice([1, heads, heads, heads]), max(V, 1)
    mask_shape = [choose.choice([1, n]) for n in (N, heads, T)][choose.randrange(4) :]
    integers = {
        "labels": data.integers(-1, V, (N, T)),
        "ids": data.integers(0, V, N),
        "bits": data.integers(0, 2, (N, T)),
    }
    return examples(D, H, V, heads, **integers, mask=data.random((*mask_shape, S)) < choose.random())[name], (N, T, S)


def spoiled(x, choose):
    """-> x with one thing about it changed, and whether results still have to match"""
    kind = choose.choice(["type", "shape", "value", "value"])
    if kind == "type":
        dtype = np.dtype(choose.choice(OTHER_TYPES))
        return (abs(x) if dtype.kind == "u" else x).astype(dtype), True  # or it would wrap to a size that overflows
    if kind == "shape":
        return choose.choice([x[None], x[..., 1:], x[1:], x.T, x.ravel(), np.concatenate([x, x]), x.sum()]), True
    if x.size and x.dtype != bool:
        for _ in range(choose.randint(1, 3)):
            x.flat[choose.randrange(x.size)] = choose.choice(NOT_FINITE if x.dtype.kind == "f" else WILD_IDS)
    return x, x.dtype.kind != "f"


def is_clear(error):
    """Raised on purpose by a check of fastseq's, not by NumPy or by the binding's last guard."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return place.filename.startswith(fastseq.__path__[0]) and place.line.startswith("raise")


def outcome(example, weights, arguments, change_dout, reference):
    try:
        with backends.using_reference(reference):
            return both_passes(example.make(*weights), arguments, change_dout)
    except (TypeError, ValueError, IndexError) as error:
        if not is_clear(error):
            raise
        return repr(error)


def distance(results, expected):
    """Over all the arrays together, since some gradients are zero but for rounding."""
    assert [x.shape for x in results] == [x.shape for x in expected]
    worst = np.max([np.abs(x - y).max(initial=0) for x, y in zip(results, expected, strict=True)])
    return worst / max(np.abs(x).max(initial=1) for x in expected)


@np.errstate(all="ignore")
def check(name, choose):
    """-> how the case ended, if that is an allowed way. `choose` is a random.Random."""
    data = np.random.default_rng(choose.getrandbits(32))
    example, (N, T, S) = draw_example(name, choose, data)

    def floats(shape, scale=1.0):
        return scale * data.standard_normal(shape, np.float32)

    weights = [floats(shape, max(shape[0], 1) ** -0.5) for shape in example.weight_shapes.values()]
    arguments = [floats(x) if isinstance(x, tuple) else x for x in example.inputs.values()]
    if "lengths" in inspect.signature(getattr(fastseq, name).forward).parameters and choose.random() < 0.5:
        arguments.append(data.integers(0, 1 + (max(S - 1, 0) if name == "TimeAttention" else T), N))
    arrays, comparable = [*weights, *arguments], True
    if choose.random() < 0.4:
        place = choose.randrange(len(weights) if choose.random() < 0.7 else 0, len(arrays))
        arrays[place], comparable = spoiled(arrays[place], choose)
    layouts = [*DISGUISES.values(), *[guarded] * 4, *[np.asarray] * 8]
    arrays = [choose.choice(layouts)(x) if np.ndim(x) and x.size else x for x in arrays]
    weights, arguments, layout = arrays[: len(weights)], arrays[len(weights) :], choose.choice(layouts)
    isa.select(choose.choice(isa.available()))
    fastseq.set_num_threads(choose.randint(1, 3))

    def run(reference, convert=lambda x: x):
        given = [*map(convert, weights)], [*map(convert, arguments)]
        return outcome(example, *given, lambda dout: layout(dout) if dout.size else dout, reference)

    results, expected = run(False), run(True)
    if not comparable:
        return "not finite"
    if isinstance(results, str) or isinstance(expected, str):
        assert results == expected
        return "refused"
    assert [x.dtype for x in results] == [x.dtype for x in expected]
    if not distance(results, expected) <= 1e-4 and not all(map(same, results, expected)):
        # A norm over two or three values magnifies rounding. Then it is enough to be about as exact as the reference.
        exact = run(True, lambda x: x.astype(np.float64) if x.dtype.kind == "f" else x)
        assert distance(results, exact) <= 10 * distance(expected, exact)
        return "ill-conditioned"
    return "equal"


def same(x, y):
    return np.array_equal(x, y, equal_nan=True)


if __name__ == "__main__":
    run_seeds(check, list(EXAMPLES), *map(int, sys.argv[1:]))
