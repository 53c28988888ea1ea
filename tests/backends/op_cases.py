"""The table of op cases. Each runs forward and backward on any backend and returns every result.

Sizes sit at, below and above the vector widths (4, 8, 16), the product's tile (6 x 16 or 64), its blocks, the
attention tile (64 queries x 128 keys), and the point where work is shared between threads.
"""

import itertools
from functools import partial
from typing import get_args

import numpy as np

from fastseq.backends.compressed import CompressedWeight
from fastseq.backends.contract import (
    LEFT_TO_REFERENCE,
    Activation,
    AdamStep,
    AttentionProblem,
    Decay,
    Descent,
    DropoutMask,
    Elementwise,
    MomentumStep,
    Norm,
    RmsStep,
    Slide,
    Window,
)
from fastseq.weights.rounding import compressed
from tests.backends.guarded import guarded

WIDTHS = [1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 47, 48, 49, 63, 64, 65, 127, 129]
CELLS = ["tanh", "lstm", "gru"]
ACTIVATIONS = get_args(Activation)
FUNCTIONS = get_args(Elementwise)
DRAW = DropoutMask(0xFEDCBA9876543210, int(0.3 * 2**24), 1 / 0.7)


class Arrays:
    """Makes the same float32 values in any float type."""

    def __init__(self, dtype):
        self.dtype, self.random = dtype, np.random.default_rng(1)

    def normal(self, *shape, scale=1.0, order="C"):
        return guarded((scale * self.random.standard_normal(shape)).astype(np.float32).astype(self.dtype), order)

    def output(self, *shape, order="C"):
        return guarded(np.full(shape, np.nan, self.dtype), order)

    def gradients(self, frozen, order="C", **shapes):
        """An output for each name, or None if it is in `frozen`."""
        return [
            None if name in frozen.split("+") else self.output(*shape, order=order) for name, shape in shapes.items()
        ]

    def ids(self, end, count):
        return guarded((end ** self.random.random(count)).astype(np.int64) % end if count else np.zeros(0, np.int64))

    def labels(self, classes, count, ignored):
        labels = self.random.integers(0, classes, count)
        return guarded(np.where(self.random.random(count) < ignored, -1, labels))


def given(*results):
    return [x for x in results if x is not None]


def affine(ops, new, R, D, H, x_order="C", W_order="C", frozen=""):
    x, W, b = new.normal(R, D, order=x_order), new.normal(D, H, order=W_order), new.normal(H)
    dW, db = new.gradients(frozen, W_order, W=(D, H), b=(H,))
    return given(
        ops.affine_forward(x, W, b), ops.affine_backward(x, W, new.normal(R, H, order=x_order), dW, db), dW, db
    )


def compressed_affine(ops, new, R, D, H, kind, first=0):
    W = compressed("W", new.normal(D, first + H, scale=D**-0.5), kind)
    codes = W.codes._replace(**{name: guarded(x) for name, x in W.codes.arrays.items()})
    W = CompressedWeight(codes, first + H)[:, first:]
    x, b, db = new.normal(R, D), new.normal(H), new.output(H)
    hidden, slopes = ops.activated_affine(x, W, b, "gelu")
    dx = ops.affine_backward(x, W, new.normal(R, H), None, db)
    through = ops.affine_backward(hidden, compressed("W", new.normal(H, 5), kind), new.normal(R, 5), None, None, slopes)
    loss, saved = ops.affine_loss_forward(x, W, None, new.labels(H, R, 0.2), 0.0, True)
    return ops.affine_forward(x, W, None), hidden, dx, db, through, loss, ops.affine_loss_backward(saved, R, None, None)


def matmul(ops, new, R, D, H, x_order="C", W_order="C"):
    a, b = new.normal(R, D, order=x_order), new.normal(D, H, order=W_order)
    fresh, added = new.output(R, H, order=W_order), new.normal(R, H + 2, order=x_order)
    ops.matmul(a, b, fresh, -0.5, False)
    ops.matmul(a, b, added[:, 1:-1], 2.0, True)
    return fresh, added


def embedding(ops, new, R, V, D, order="C"):
    W, ids, dW = new.normal(V, D, order=order), new.ids(V, R), new.output(V, D, order=order)
    ops.embedding_backward(ids, new.normal(R, D), dW)
    return ops.embedding_forward(W, ids), dW


def loss(ops, new, R, V, smoothing, ignored=0.2):
    value, saved = ops.loss_forward(new.normal(R, V, scale=4), new.labels(V, R, ignored), smoothing)
    return value, ops.loss_backward(saved, -1.5 * R)


def affine_log_probs(ops, new, R, D, V, order="C", bias=True, frozen="", hint=False):
    x, W, b = new.normal(R, D), new.normal(D, V, scale=2 / D**0.5, order=order), new.normal(V)
    dW, db = new.gradients(frozen, order, W=(D, V), b=(V,))
    values, saved = ops.affine_log_probs(x, W, b if bias else None, new.labels(V, R, 0), hint)
    return given(values, ops.affine_log_probs_backward(saved, new.normal(R), dW, db), dW, db)


def affine_loss(ops, new, R, D, V, smoothing=0.0, ignored=0.0, order="C", bias=True, frozen="", hint=False):
    x, W, b = new.normal(R, D), new.normal(D, V, scale=2 / D**0.5, order=order), new.normal(V)
    dW, db = new.gradients(frozen, order, W=(D, V), b=(V,))
    value, saved = ops.affine_loss_forward(x, W, b if bias else None, new.labels(V, R, ignored), smoothing, hint)
    return given(value, ops.affine_loss_backward(saved, 0.7 * R, dW, db), dW, db)


def recurrent(ops, new, cell, N, T, D, H, order="C", bias=True, padded=False, fresh=False, frozen=""):
    width, state_parts = {"tanh": 1, "lstm": 4, "gru": 3}[cell] * H, 2 if cell == "lstm" else 1
    Wx, Wh = (new.normal(n, width, scale=max(n, 1) ** -0.5, order=order) for n in (D, H))
    b = new.normal(width) if bias else None
    dWx, dWh, db = new.gradients(frozen if bias else f"{frozen}+b", order, Wx=(D, width), Wh=(H, width), b=(width,))
    state = [None if fresh else new.normal(N, H) for _ in range(state_parts)]
    lengths = np.arange(N) % (T + 1) if padded else None
    dc = new.normal(N, H) if cell == "lstm" and not (padded or fresh) else None
    hs, last, saved = ops.recurrent_forward(cell, new.normal(N, T, D), Wx, Wh, b, state, lengths)
    dxs, dstate = ops.recurrent_backward(saved, new.normal(N, T, H), dWx, dWh, db, dc)
    return given(hs, *last, dxs, *dstate, dWx, dWh, db)


def bags(ops, new, N, K, V, D, order="C"):
    W, dW = new.normal(V, D, order=order), new.output(V, D, order=order)
    ids, weights, x = new.ids(V, N * K).reshape(N, K), new.normal(N, K), new.normal(N, D)
    ops.bag_scatter(ids, weights, x, dW)
    ops.bag_scatter(ids[::-1], weights, x, dW, accumulate=True)
    return ops.bag_sums(W, ids, weights), ops.bag_dots(W, ids, x), dW, *ops.sampled_loss(W, ids, x, (K + 2) // 3)


def sparse_scatter(ops, new, N, K, V, D, order="C"):
    dW = new.output(V, D, order=order)
    ids, weights, x = new.ids(V, N * K).reshape(N, K), new.normal(N, K), new.normal(N, D)
    ops.bag_scatter(ids // 2, weights, x, dW)
    ops.sparse_scatter(ids, weights, x, dW, ids.ravel() // 2)
    return (dW,)


def activations(ops, new, R, V):
    return ops.sigmoid(new.normal(R * V, scale=30)), ops.softmax(new.normal(R, V, scale=4))


def activate(ops, new, R, function):
    x = new.normal(R, scale=3)
    return ops.activate(x, function), ops.activate_backward(x, new.normal(R), function)


def gate(ops, new, R, F, activation, order="C"):
    x = new.normal(R, 2 * F, scale=3, order=order)
    return ops.gate(x, activation), ops.gate_backward(x, new.normal(R, F, order=order), activation)


def rotate(ops, new, R, heads, d, order="C"):
    """Into another array, and then back in place, in some columns of a wider one."""
    turns, positions = new.normal(11, d, order=order), new.ids(11, R)
    wide, out = new.normal(R, 3 + heads * d, order=order), new.output(R, heads * d, order=order)
    x = wide[:, 3:]
    ops.rotate(x, turns, positions, False, out)
    ops.rotate(x, turns, positions, True, x)
    return out, wide


def likeliest(ops, new, R, V, count):
    scores = new.normal(R, V, scale=30).round()  # with ties
    log_probs, ids = ops.likeliest(scores, count)
    return log_probs, ids.astype(scores.dtype) % 100


def affine_likeliest(ops, new, R, D, V, count, order="F"):
    x, W, b = new.normal(R, D), new.normal(D, V, order=order), new.normal(V)
    for values in x, W, b:
        values.round(out=values)  # exact sums, with ties
    b[1 : V // 3] = -np.inf
    log_probs, ids = ops.affine_likeliest(x, W, b, count)
    return log_probs, ids.astype(x.dtype) % 100


def feed_forward(ops, new, R, D, F, activation, order="C", bias=True):
    shapes = (D, F), (F,), (F, D), (D,)
    weights = [new.normal(*shape, scale=2 * max(shape[0], 1) ** -0.5, order=order) for shape in shapes]
    x, grads = new.normal(R, D), [new.output(*shape, order=order) for shape in shapes]
    if activation == "relu":  # eighths sum exactly, so no unit falls on different sides of zero
        x, weights[0], weights[1] = ((8 * a).round() / 8 for a in (x, *weights[:2]))
    W1, b1, W2, b2 = weights
    b1 = b1 if bias else None
    hidden, slopes = ops.activated_affine(x, W1, b1, activation)
    inferred, no_slopes = ops.activated_affine(x, W1, b1, activation, for_backward=False)
    assert no_slopes is None
    dinner = ops.affine_backward(hidden, W2, new.normal(R, D), *grads[2:], slopes)
    return ops.affine_forward(hidden, W2, b2), hidden, inferred, ops.affine_backward(x, W1, dinner, *grads[:2]), *grads


def add_norm(ops, new, R, D, branch=True, total=False, draw=None, centred=True, beta=True, frozen=""):
    x, added, grads = new.normal(R, D), new.normal(R, D), new.gradients(frozen, gamma=(D,), beta=(D,))
    norm = Norm(new.normal(D), new.normal(D) if beta else None, 1e-2, centred)
    *results, saved = ops.add_norm_forward(x, added if branch else None, draw, norm)
    *inferred, nothing = ops.add_norm_forward(x, added if branch else None, draw, norm, for_backward=False)
    assert nothing is None
    results.append(ops.normed_again(saved, norm))
    results += ops.add_norm_backward(saved, new.normal(R, D), new.normal(R, D) if total else None, *grads)
    return given(ops.add_dropped(x, added, draw), *results, *inferred, *grads)


def dropout(ops, new, R, D):
    return (ops.dropout(new.normal(R, D), DRAW),)


def make_mask(new, kind, N, heads, Tq, Tk):
    keys, queries = np.arange(Tk), np.arange(Tq)[:, None]
    masks = {
        "padding": lambda: (keys < new.random.integers(0, Tk + 1, N)[:, None])[:, None, None],
        "left-padding": lambda: (keys >= new.random.integers(0, Tk + 1, N)[:, None])[:, None, None],
        "random": lambda: new.random.random((N, heads, Tq, Tk)) < 0.6,
        "band": lambda: abs(keys - queries) < 20,
        "transposed": lambda: (new.random.random((Tk, Tq)) < 0.5).T,
        "queries": lambda: queries % 3 > 0,
    }
    mask = masks[kind]()
    return np.broadcast_to(guarded(mask, "F" if kind == "transposed" else "C"), (N, heads, Tq, Tk))


def attention(
    ops,
    new,
    Tq,
    Tk,
    d=16,
    dv=None,
    N=2,
    heads=2,
    kv_heads=None,
    mask=None,
    bias=False,
    L=None,
    strided=False,
    **options,
):
    def tensor(make, heads, T, width):  # strided: heads side by side, as a projection leaves them
        return make(N, T, heads, width).swapaxes(1, 2) if strided else make(N, heads, T, width)

    dv, kv_heads = d if dv is None else dv, kv_heads or heads
    shapes = (heads, Tq, d), (kv_heads, Tk, d), (kv_heads, Tk, dv)
    problem = AttentionProblem(
        *(tensor(new.normal, *shape) for shape in shapes),
        scale=options.pop("scale", max(d, 1) ** -0.5),
        mask=mask and make_mask(new, mask, N, heads, Tq, Tk),
        bias=np.broadcast_to(new.normal(heads, Tq, Tk), (N, heads, Tq, Tk)) if bias else None,
        distance_bias=new.normal(heads, 2 * L - 1) if L else None,
        **options,
    )
    out = tensor(new.output, heads, Tq, dv)
    grads = [tensor(new.output, *shape) for shape in shapes]
    grads += [new.output(N, heads, Tq, Tk) if bias else None, new.output(heads, 2 * L - 1) if L else None]
    saved = ops.attention_forward(problem, out)
    ops.attention_backward(saved, tensor(new.normal, heads, Tq, dv), *grads)
    return given(out, ops.attention_weights(saved), *grads)


def attention_to_its_keys(ops, new, Tq, Tk, order, kv_heads=2):
    q, k, out = new.normal(1, 2, Tq, 9), new.normal(1, kv_heads, Tk, 9), new.output(1, 2, Tq, 9)
    dq, dk = new.output(*q.shape), new.output(*k.shape, order=order)
    ops.attention_backward(
        ops.attention_forward(AttentionProblem(q, k, k, 0.3), out), new.normal(*q.shape), dq, dk, None
    )
    return out, dq, dk


def packed_attention(ops, new, query_lengths, key_lengths, **options):
    queries, keys = np.cumsum([0, *query_lengths]), np.cumsum([0, *key_lengths])
    return attention(ops, new, queries[-1], keys[-1], strided=True, query_offsets=queries, key_offsets=keys, **options)


def store_in_cache(ops, new, R, kv_heads, d):
    cache = guarded(new.normal(2 * kv_heads, 90, d))  # the other slots must keep their values
    ops.store_in_cache(cache, guarded(new.random.permutation(90)[:R]), new.normal(R, 2 * kv_heads * d))
    return (cache,)


def read_from_cache(ops, new, R, kv_heads, d, bfloat16):
    both = 2 * kv_heads
    cache = guarded(np.zeros((both, 90, d // 2), np.uint32)) if bfloat16 else new.output(both, 90, d)
    ops.store_in_cache(cache, guarded(new.random.permutation(90)), new.normal(90, both * d))
    return (ops.read_from_cache(cache, guarded(new.random.integers(0, 90, R))),)


def cached_attention(ops, new, R, S, heads, d, kv_heads=None, L=None, bfloat16=False):
    lengths = S - np.arange(R) ** 4 % (S + 1)
    slots = np.where(np.arange(S) < lengths[:, None], new.random.integers(0, 90, (R, S)), -1)
    q = new.normal(R, 3 * heads * d)[:, : heads * d]
    both = 2 * (kv_heads or heads)
    cache = guarded(np.zeros((both, 90, d // 2), np.uint32)) if bfloat16 else new.output(both, 90, d)
    ops.store_in_cache(cache, guarded(new.random.permutation(90)), new.normal(90, both * d + 1)[:, 1:])
    distance_bias = new.normal(heads, 2 * L - 1) if L else None
    return (ops.cached_attention(q, cache, guarded(slots), heads, d**-0.5, distance_bias),)


def relative_attention(ops, new, Tq, Tk, N=2, heads=3, d=20, **options):
    lengths = Tq, Tk, Tk
    problem = AttentionProblem(*(new.normal(N, heads, T, d) for T in lengths), d**-0.5, causal=True, **options)
    out, *grads = (new.output(N, heads, T, d) for T in (Tq, *lengths))
    saved = ops.relative_attention_forward(problem, new.normal(N * Tq, heads * d), new.normal(Tk, heads * d), out)
    return out, *ops.relative_attention_backward(saved, new.normal(*out.shape), *grads), *grads


RULES = {  # and how many arrays of state each has
    Decay(0.7): 0,
    Descent(0.9, 0.3): 0,
    MomentumStep(1.0, 0.1, 0.9, 0.8, -0.2): 1,
    RmsStep(0.9, 0.1, 0.9, 0.3, 1e-7): 1,
    AdamStep(0.95, 0.1, 0.9, 0.999, 1e-7): 2,
}


def updates(ops, new, shape, order="C", grad_order="C", tied=False):
    """A small weight and an empty one stand on each side of the one that has this shape."""
    y, scaled = (new.normal(*shape, order=order) for _ in range(2))
    grads = [new.normal(3), new.normal(*shape, order=grad_order), new.normal(0), new.normal(*shape)]
    ops.add_scaled(y, grads[1], -0.3)
    ops.scale(scaled, 0.7)
    results = [y, scaled, *map(float, ops.norms([y, *grads]))]
    for rule, count in RULES.items():
        params, *states = ([new.normal(*x.shape, order=order) for x in grads] for _ in range(1 + count))
        for x in states[-1] if states else ():
            x *= x
        if tied:
            params[3] = params[1]
        rules = [rule] * 4 if type(rule) is Decay else [rule._replace(rate=0.1 * i) for i in range(1, 5)]
        ops.update(rules, params, () if type(rule) is Decay else grads, states)
        results += itertools.chain(params, *states)
    return results


def empty(ops, new, shape):
    return (np.zeros_like(ops.empty(shape, new.normal(1))),)


def basic_cases():
    yield partial(empty, shape=(3, 2000))
    for x_order, W_order in itertools.product("CF", "CF"):
        layout = {"x_order": x_order, "W_order": W_order}
        for i, width in enumerate(WIDTHS):
            yield partial(affine, R=1 + i % 14, D=WIDTHS[-1 - i], H=width, **layout)
        for R, D, H in [(0, 3, 5), (3, 0, 5), (3, 5, 0), (1, 4100, 70), (2, 70, 4200), (4, 300, 999), (6, 333, 1001)]:
            yield partial(affine, R=R, D=D, H=H, **layout)
            yield partial(matmul, R=R, D=D, H=H, **layout)
        for R in 2, 3, 7, 16, 17:
            yield partial(affine, R=R, D=260, H=301, **layout)
            yield partial(matmul, R=R, D=260, H=301, **layout)
        for R, D, H in [(97, 385, 130), (700, 5, 800), (1100, 40, 17), (13, 1030, 100), (200, 770, 450)]:
            yield partial(affine, R=R, D=D, H=H, **layout)

    for kind in "bfloat16", "int8", "int4":
        for i, width in enumerate(WIDTHS):
            yield partial(compressed_affine, R=i % 14, D=WIDTHS[-1 - i], H=width, kind=kind, first=i % 3 * 9)
        for R, D, H in [(1, 700, 900), (250, 1100, 70), (19, 9, 8300), (2, 4100, 600)]:
            yield partial(compressed_affine, R=R, D=D, H=H, kind=kind)

    for width in WIDTHS:
        yield partial(embedding, R=9, V=5, D=width)
        yield partial(loss, R=5, V=width, smoothing=0.0)
        yield partial(loss, R=5, V=width, smoothing=0.1)
        yield partial(affine_loss, R=9, D=7, V=width, smoothing=0.1, ignored=0.3)
        for cell, T in itertools.product(CELLS, [1, 3]):
            yield partial(recurrent, cell=cell, N=width % 7 + 1, T=T, D=5, H=width)
        yield partial(bags, N=3, K=width % 10, V=6, D=width)
        yield partial(sparse_scatter, N=3, K=width % 10, V=6, D=width)
        yield partial(activations, R=3, V=width)
        yield partial(likeliest, R=3, V=width, count=min(width, 1 + width % 9))
        yield partial(affine_likeliest, R=width, D=130 - width, V=3 * width, count=1 + width // 8)
        yield partial(feed_forward, R=1 + width % 11, D=9, F=width, activation=ACTIVATIONS[width % 4])
        yield partial(add_norm, R=4, D=width, total=width % 2 == 0, draw=DRAW if width % 3 else None)
        yield partial(attention, Tq=1, Tk=width, d=width, dv=130 - width, mask="random", bias=True)
        yield partial(store_in_cache, R=5, kv_heads=1 + width % 3, d=width)
        yield partial(read_from_cache, R=5, kv_heads=1 + width % 3, d=width, bfloat16=width % 4 == 2)
        yield partial(cached_attention, R=4, S=130 - width, heads=1 + width % 3, d=width)
        yield partial(dropout, R=3, D=width)
        yield partial(attention, Tq=width, Tk=width, causal=True)
        yield partial(attention, Tq=5, Tk=width, d=width, dv=130 - width, mask="random")
        yield partial(updates, shape=(width,))

    for R, V, D in [(0, 4, 3), (4, 4, 0), (3000, 7, 65), (700, 3000, 130), (1, 100000, 2)]:
        yield partial(embedding, R=R, V=V, D=D)
        yield partial(bags, N=R, K=6, V=V, D=D)
        yield partial(sparse_scatter, N=R, K=6, V=V, D=D)
    yield partial(bags, N=4, K=3, V=30, D=20, order="F")
    yield partial(sparse_scatter, N=4, K=3, V=30, D=20, order="F")
    for R, V in [(0, 3), (2, 20001), (900, 70)]:
        yield partial(activations, R=R, V=V)
        yield partial(likeliest, R=R, V=V, count=min(V, 70))
    for R, D, V, count in [(0, 3, 5, 1), (5, 0, 9, 2), (9, 20, 9001, 120), (9, 20, 500, 121), (300, 9, 3001, 6)]:
        for order in "CF":
            yield partial(affine_likeliest, R=R, D=D, V=V, count=count, order=order)
    for activation, order in itertools.product(ACTIVATIONS, "CF"):
        for R, D, F in [(1, 515, 771), (4, 101, 4201), (0, 3, 5), (2, 40, 203), (150, 70, 700), (30, 2100, 20)]:
            yield partial(feed_forward, R=R, D=D, F=F, activation=activation, order=order)
    for R, D in [(0, 3), (70, 1000), (2500, 40)]:
        yield partial(add_norm, R=R, D=D, branch=False)
        yield partial(add_norm, R=R, D=D, total=True, draw=DRAW)
    yield partial(embedding, R=40, V=30, D=20, order="F")

    for R, V in [(0, 5), (3, 2047), (3, 2049), (60, 10000), (2, 200001), (3000, 10)]:
        yield partial(loss, R=R, V=V, smoothing=0.1)
    yield partial(loss, R=4, V=9, smoothing=1.0)
    yield partial(loss, R=4, V=9, smoothing=0.1, ignored=1)
    for order in "CF":
        for R, ignored in [(0, 0), (1, 0), (5, 1), (150, 0), (150, 0.3)]:
            yield partial(affine_loss, R=R, D=50, V=3001, ignored=ignored, order=order)
        for frozen in "W+b", "b":  # the second belies its hint
            yield partial(
                affine_loss, R=700, D=9, V=8001, ignored=0.1, order=order, bias=False, frozen=frozen, hint=True
            )
        for R, frozen in [(0, ""), (1, "W"), (150, ""), (70, "b")]:
            yield partial(affine_log_probs, R=R, D=50, V=3001, order=order, frozen=frozen)
        for frozen in "W+b", "b":
            yield partial(affine_log_probs, R=700, D=9, V=8001, order=order, bias=False, frozen=frozen, hint=True)
        for R, D, V in [(64, 1, 2048), (97, 17, 2049), (200, 100, 2303), (130, 128, 9000), (70, 300, 2100)]:
            yield partial(affine_loss, R=R, D=D, V=V, smoothing=0.1, order=order)

    for cell, order in itertools.product(CELLS, "CF"):
        for N, T, H in [(0, 2, 3), (2, 0, 3), (1, 1, 100), (20, 9, 100), (200, 2, 20), (7, 3, 530), (100, 2, 380)]:
            yield partial(recurrent, cell=cell, N=N, T=T, D=11, H=H, order=order)
        for N, T, H in [(1, 1, 600), (130, 1, 100), (2, 2, 0)]:
            yield partial(recurrent, cell=cell, N=N, T=T, D=11, H=H, order=order, fresh=True)
        for T in 0, 1, 4:
            yield partial(recurrent, cell=cell, N=7, T=T, D=3, H=20, order=order, padded=True, bias=order == "C")

    for R, D in [(0, 3), (3, 0), (700, 650), (5000, 1)]:
        yield partial(dropout, R=R, D=D)

    for causal in False, True:
        for Tq, Tk in [(0, 3), (3, 0), (1, 300), (70, 3), (130, 257), (300, 128)]:
            yield partial(attention, Tq=Tq, Tk=Tk, causal=causal)
        for mask in ["padding", "left-padding", "random", "band", "transposed", "queries"]:
            yield partial(attention, Tq=150, Tk=280, N=3, causal=causal, mask=mask)
            yield partial(attention, Tq=1, Tk=280, N=3, causal=causal, mask=mask)
        yield partial(attention, Tq=1, Tk=140, causal=causal, dropout=DRAW)
        for window in 1, 2, 31, 64, 65, 200, 1 << 62:
            for Tq, Tk in (1, 300), (100, 100), (300, 300), (70, 330), (200, 90):
                yield partial(attention, Tq=Tq, Tk=Tk, N=1, causal=causal, window=window)
        yield partial(attention, Tq=200, Tk=210, causal=causal, window=40, mask="random", L=210, dropout=DRAW)
        yield partial(packed_attention, query_lengths=[3, 0, 170], key_lengths=[30, 2, 190], causal=causal, window=9)
        yield partial(attention, Tq=67, Tk=140, causal=causal, bias=True, scale=1.0)
        yield partial(attention, Tq=67, Tk=140, causal=causal, dropout=DRAW, strided=True)
        yield partial(attention, Tq=600, Tk=600, N=1, heads=1, d=64, causal=causal)
        yield partial(attention, Tq=300, Tk=310, N=1, causal=causal, mask="random", bias=True, dropout=DRAW)
        yield partial(packed_attention, query_lengths=[3, 0, 70, 1, 5], key_lengths=[3, 2, 140, 9, 0], causal=causal)
        yield partial(
            packed_attention, query_lengths=[500, 30], key_lengths=[200, 9], N=1, causal=causal, mask="random",
            bias=True, dropout=DRAW,
        )  # fmt: skip
    for Tq, Tk, order in [(1, 5, "C"), (7, 30, "F"), (300, 140, "C")]:
        yield partial(attention_to_its_keys, Tq=Tq, Tk=Tk, order=order)
    for R, S in [(0, 3), (3, 0), (1, 2100), (150, 5)]:
        yield partial(cached_attention, R=R, S=S, heads=4, d=32)
    for Tq, Tk in [(0, 0), (0, 3), (1, 1), (1, 140), (3, 5), (64, 128), (130, 130), (70, 300)]:
        yield partial(relative_attention, Tq=Tq, Tk=Tk)
    yield partial(relative_attention, Tq=20, Tk=33, dropout=DRAW)
    yield partial(relative_attention, Tq=2, Tk=3, N=0)
    for sizes in [{"N": 0}, {"heads": 0}, {"d": 0, "dv": 3}, {"dv": 0}]:
        yield partial(attention, Tq=3, Tk=4, **sizes)

    for shape in [(), (0,), (4095,), (4097,), (300001,)]:
        yield partial(updates, shape=shape)
        yield partial(updates, shape=shape, tied=True)
    for order, grad_order in itertools.product("CF", "CF"):
        yield partial(updates, shape=(37, 130), order=order, grad_order=grad_order)


def elementwise_cases():
    """A function that is added to the contract gets its cases here by itself."""
    for function, R in itertools.product(FUNCTIONS, [*WIDTHS, 0, 70001]):
        yield partial(activate, R=R, function=function)
    for i, width in enumerate(WIDTHS):
        yield partial(gate, R=3, F=width, activation=ACTIVATIONS[i % len(ACTIVATIONS)])
        yield partial(rotate, R=5, heads=1 + width % 3, d=2 * width)
    for activation, (R, F) in itertools.product(ACTIVATIONS, [(0, 3), (3, 0), (1, 50001), (701, 99)]):
        yield partial(gate, R=R, F=F, activation=activation)
    yield partial(gate, R=4, F=9, activation="swish", order="F")
    for R, heads, d, order in [(0, 2, 4, "C"), (3, 0, 4, "C"), (3, 2, 0, "C"), (2001, 8, 64, "C"), (4, 2, 6, "F")]:
        yield partial(rotate, R=R, heads=heads, d=d, order=order)


def frozen_and_absent_weight_cases():
    for frozen, order in itertools.product(["W", "b", "W+b"], "CF"):
        for R, D, H in [(0, 3, 5), (3, 17, 9), (97, 130, 65)]:
            yield partial(affine, R=R, D=D, H=H, x_order=order, W_order=order, frozen=frozen)
        for R, D, V in [(0, 3, 5), (9, 7, 33), (200, 17, 2303)]:
            yield partial(affine_loss, R=R, D=D, V=V, smoothing=0.1, order=order, bias=frozen != "b", frozen=frozen)
    for cell, frozen in itertools.product(CELLS, ["Wx", "Wh", "b", "Wx+Wh+b"]):
        yield partial(recurrent, cell=cell, N=3, T=4, D=5, H=17, frozen=frozen)
    for activation in ACTIVATIONS:
        yield partial(feed_forward, R=7, D=9, F=33, activation=activation, bias=False)
    for frozen, centred in itertools.product(["gamma", "beta", "gamma+beta"], [True, False]):
        yield partial(add_norm, R=70, D=33, centred=centred, beta=frozen != "beta", frozen=frozen)
    for D in WIDTHS:
        options = {"total": True, "draw": DRAW} if D % 2 else {"branch": D % 3 > 0}
        yield partial(add_norm, R=4, D=D, centred=False, beta=False, frozen="beta", **options)
    for R, D in [(0, 3), (2500, 40)]:
        yield partial(add_norm, R=R, D=D, centred=False)


def grouped_key_and_distance_cases():
    for width in WIDTHS:
        yield partial(attention, Tq=width, Tk=130 - width, heads=4, kv_heads=1 + width % 2, L=max(width, 130 - width))
        yield partial(cached_attention, R=4, S=width, heads=6, kv_heads=1 + width % 3, d=130 - width, L=width)
    for causal in False, True:
        for Tq, Tk in [(0, 3), (3, 0), (1, 1), (1, 300), (70, 3), (65, 257), (300, 300)]:
            yield partial(attention, Tq=Tq, Tk=Tk, causal=causal, heads=6, kv_heads=2, N=1, strided=True)
            yield partial(attention, Tq=Tq, Tk=Tk, causal=causal, L=max(Tq, Tk) + Tq % 2)
        everything = {"causal": causal, "heads": 4, "kv_heads": 2, "bias": True, "dropout": DRAW}
        for mask in "left-padding", "random", "band":
            yield partial(attention, Tq=150, Tk=280, mask=mask, L=300, **everything)
        yield partial(
            packed_attention, query_lengths=[3, 0, 70, 1, 5], key_lengths=[3, 2, 140, 9, 0], L=140, **everything
        )
        yield partial(packed_attention, query_lengths=[300, 30], key_lengths=[200, 9], N=1, L=300, **everything)
    yield partial(attention, Tq=3, Tk=4, N=0, kv_heads=1, L=4)
    yield partial(attention, Tq=9, Tk=9, scale=0.0, L=9)
    for Tq, Tk, order in [(7, 30, "F"), (300, 140, "C")]:
        yield partial(attention_to_its_keys, Tq=Tq, Tk=Tk, order=order, kv_heads=1)
    for R, S in [(0, 3), (3, 0), (150, 5)]:
        yield partial(cached_attention, R=R, S=S, heads=4, kv_heads=2, d=32, L=8)
    for heads, d, bfloat16 in itertools.product([1, 2, 3, 4, 7], [2, 38, 64], [False, True]):
        yield partial(cached_attention, R=6, S=385, heads=2 * heads, kv_heads=2, d=d, L=400, bfloat16=bfloat16)


def sliding(new, shape, size, stride, padding):
    """A picture of one row is a sequence."""
    slide = Slide(size, stride, padding)
    return new.normal(*shape), Window(Slide(1) if shape[1] == 1 else slide, slide)


def unfold(ops, new, **geometry):
    x, window = sliding(new, **geometry)
    rows = ops.unfold(x, window)
    return rows, ops.fold(new.normal(*rows.shape), x.shape, window)


def convolve(ops, new, F, activation, order="C", **geometry):
    x, window = sliding(new, **geometry)
    depth = window.cells * x.shape[3]
    W = new.normal(depth, F, scale=depth**-0.5, order=order)
    shortcut = new.normal(np.prod(window.grid(x.shape)), F)
    plain = ops.convolve(x, W, None, window, activation, None)
    return plain, ops.convolve(x, W, new.normal(F), window, activation, shortcut)


def max_pool(ops, new, **geometry):
    return [ops.max_pool(*sliding(new, **geometry))]


def max_pool_backward(ops, new, **geometry):
    x, window = sliding(new, **geometry)
    return [ops.max_pool_backward(x, new.normal(*window.grid(x.shape), x.shape[3]), window)]


def window_cases():
    for shape, size, stride, padding in [
        ((2, 5, 7, 3), 3, 1, 1),
        ((0, 4, 4, 2), 3, 2, 1),
        ((3, 1, 30, 17), 3, 2, 1),
        ((1, 9, 8, 33), 1, 1, 0),
        ((1, 9, 8, 16), 1, 2, 0),
        ((2, 2, 3, 1), 7, 2, 3),
        ((1, 11, 10, 9), 2, 3, 0),
        ((2, 41, 37, 80), 3, 1, 2),  # in several bands
    ]:
        geometry = {"shape": shape, "size": size, "stride": stride, "padding": padding}
        yield from (partial(case, **geometry) for case in (unfold, max_pool, max_pool_backward))
        yield partial(convolve, F=shape[2] + 12, activation="relu", **geometry)
    for activation, order in itertools.product([None, *ACTIVATIONS], "CF"):
        yield partial(
            convolve, F=65, activation=activation, order=order, shape=(1, 3, 5, 4), size=2, stride=1, padding=1
        )


def name_of(case):
    return "-".join([case.func.__name__, *(f"{k}={'on' if v is DRAW else v}" for k, v in case.keywords.items())])


GROUPS = basic_cases, elementwise_cases, frozen_and_absent_weight_cases, grouped_key_and_distance_cases, window_cases
CASES = {name_of(case): case for group in GROUPS for case in group()}


def is_left_to_reference(case, backend):
    """A case of an op that a backend may lack is named after that op."""
    return bool({case.func.__name__, case.keywords.get("function")} & LEFT_TO_REFERENCE[backend])
