"""The workloads on JAX, each as one jitted function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import LEARNING_RATE, MAX_NORM, Step


def with_gradients(function: Callable[..., jax.Array], inputs: list[Any], dout: Any = 1.0) -> Step:
    @jax.jit
    def both_passes(inputs: list[Any], dout: jax.Array) -> list[Any]:
        out, pull_back = jax.vjp(function, *inputs)
        return [out, *pull_back(dout)]

    arguments = jax.device_put((inputs, np.asarray(dout, np.float32)))
    return lambda: jax.block_until_ready(both_passes(*arguments))


def mean_loss(scores: jax.Array, labels: np.ndarray) -> jax.Array:
    chosen = jnp.take_along_axis(scores, np.maximum(labels, 0)[..., None], axis=-1)[..., 0]
    return (jax.nn.logsumexp(scores, axis=-1) - chosen).mean(where=labels >= 0)


def thinned(x: jax.Array, ratio: float, key: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, ratio, x.shape), 0, x / (1 - ratio)) if ratio else x


def clipped_share(grads: Any) -> jax.Array:
    norm = jnp.sqrt(sum(jnp.vdot(grad, grad) for grad in jax.tree.leaves(grads)))
    return jnp.minimum(1, MAX_NORM / (norm + 1e-6))


def run_lstm(xs: jax.Array, Wx: jax.Array, Wh: jax.Array, b: jax.Array) -> jax.Array:
    """xs is (T, N, D)."""

    def advance(state: Any, from_input: jax.Array) -> Any:
        h, c = state
        f, g, i, o = jnp.split(from_input + h @ Wh, 4, axis=1)
        c = jax.nn.sigmoid(f) * c + jnp.tanh(g) * jax.nn.sigmoid(i)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    start = jnp.zeros((xs.shape[1], len(Wh)))
    return jax.lax.scan(advance, (start, start), xs @ Wx + b)[1]


def xent(scores: np.ndarray, labels: np.ndarray) -> Step:
    return with_gradients(partial(mean_loss, labels=labels), [scores])


def output_loss(xs: np.ndarray, W: np.ndarray, b: np.ndarray, labels: np.ndarray) -> Step:
    return with_gradients(lambda x, W, b: mean_loss(x.reshape(-1, len(W)) @ W + b, labels.ravel()), [xs, W, b])


def embedding(W: np.ndarray, ids: np.ndarray, dout: np.ndarray) -> Step:
    return with_gradients(lambda table: table[ids], [W], dout)


# JAX wants time before batch in a scan, and before heads in attention. Converting is not timed.


def lstm(weights: list[np.ndarray], xs: np.ndarray, dout: np.ndarray) -> Step:
    return with_gradients(run_lstm, [xs.swapaxes(0, 1), *weights], dout.swapaxes(0, 1))


def lstm_results(results: list[Any]) -> list[Any]:
    out, dx, _, dWh, _ = results
    return [out.swapaxes(0, 1), dx.swapaxes(0, 1), dWh]


def attention(qkv: list[np.ndarray], dout: np.ndarray, causal: bool, mask: np.ndarray | None) -> Step:
    attend = partial(jax.nn.dot_product_attention, mask=mask, is_causal=causal)
    return with_gradients(attend, [x.swapaxes(1, 2) for x in qkv], dout.swapaxes(1, 2))


def attention_results(results: list[Any]) -> list[Any]:
    return [x.swapaxes(1, 2) for x in results]


def language_model(
    table: np.ndarray,
    cells: list[list[np.ndarray]],
    output: np.ndarray | None,
    bias: np.ndarray,
    ids: np.ndarray,
    labels: np.ndarray,
    dropout: float,
) -> Step:
    def forward(params: Any, keys: jax.Array) -> jax.Array:
        table, cells, output, bias = params
        hs = thinned(table[ids.T], dropout, keys[0])
        for cell, key in zip(cells, keys[1:], strict=True):
            hs = thinned(run_lstm(hs, *cell), dropout, key)
        scores = hs.reshape(ids.size, -1) @ (table.T if output is None else output) + bias
        return mean_loss(scores, labels.T.ravel())

    @partial(jax.jit, donate_argnums=0)
    def train(params: Any, key: jax.Array) -> Any:
        keys = jax.random.split(key, len(cells) + 2)
        loss, grads = jax.value_and_grad(forward)(params, keys[1:])
        rate = LEARNING_RATE * clipped_share(grads)
        return loss, jax.tree.map(lambda param, grad: param - rate * grad, params, grads), keys[0]

    params, key = jax.tree.map(jnp.array, (table, cells, output, bias)), jax.random.key(0, impl="rbg")

    def step() -> list[Any]:
        nonlocal params, key
        loss, params, key = jax.block_until_ready(train(params, key))
        return [loss, params[0], params[-1]]

    return step


def transformer(
    params: list[np.ndarray], xs: np.ndarray, ts: np.ndarray, sizes: dict[str, int], dropout: float
) -> Step:
    D, heads, layers = sizes["d_model"], sizes["n_heads"], range(sizes["n_layers"])
    angles = np.arange(ts.shape[1])[:, None] / 10000 ** (np.arange(0, D, 2) / D)
    positions = np.stack([np.sin(angles), np.cos(angles)], 2).reshape(-1, D).astype(np.float32)

    def forward(params: list[jax.Array], key: jax.Array) -> jax.Array:
        table, links = params[0], (params[i : i + 6] for i in range(1, len(params), 6))
        keys = iter(jax.random.split(key, 5 * len(layers) + 2))

        def embedded(ids: np.ndarray) -> jax.Array:
            return thinned((table[ids] * D**0.5 + positions[: ids.shape[1]]).reshape(-1, D), dropout, next(keys))

        def link(x: jax.Array, memory: jax.Array | None = None, causal: bool = False) -> jax.Array:
            W, b, Wo, bo, gamma, beta = next(links)
            if memory is None:
                inner = jax.nn.relu(x @ W + b)
            else:
                qkv = x @ W[:, :D] + b[:D], *jnp.split(memory @ W[:, D:] + b[D:], 2, axis=1)
                split = (part.reshape(len(xs), -1, heads, D // heads) for part in qkv)
                inner = jax.nn.dot_product_attention(*split, is_causal=causal).reshape(x.shape)
            return jax.nn.standardize(x + thinned(inner @ Wo + bo, dropout, next(keys))) * gamma + beta

        memory, hs = embedded(xs), embedded(ts[:, :-1])
        for _ in layers:
            memory = link(link(memory, memory))
        for _ in layers:
            hs = link(link(link(hs, hs, causal=True), memory))
        scores = hs @ table.T
        return 0.9 * mean_loss(scores, ts[:, 1:].ravel()) - 0.1 * jax.nn.log_softmax(scores).mean()

    @partial(jax.jit, donate_argnums=0)
    def train(state: Any) -> Any:
        (params, ms, vs, count), (key, next_key) = state[:4], jax.random.split(state[4])
        loss, grads = jax.value_and_grad(forward)(params, key)
        share = clipped_share(grads)
        grads, rate = [grad * share for grad in grads], 1e-3 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        ms = [0.9 * m + 0.1 * grad for m, grad in zip(ms, grads, strict=True)]
        vs = [0.999 * v + 0.001 * grad**2 for v, grad in zip(vs, grads, strict=True)]
        params = [param - rate * m / (jnp.sqrt(v) + 1e-7) for param, m, v in zip(params, ms, vs, strict=True)]
        return [loss, grads[0]], (params, ms, vs, count + 1, next_key)

    moments = ([jnp.zeros(param.shape) for param in params] for _ in range(2))
    state = list(map(jnp.array, params)), *moments, jnp.float32(1), jax.random.key(0, impl="rbg")

    def step() -> list[Any]:
        nonlocal state
        results, state = jax.block_until_ready(train(state))
        return results

    return step
