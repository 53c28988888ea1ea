from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module


def rotate(x: Array, cos_sin: Array, positions: Array, inverse: bool, out: Array) -> None:
    xp = array_module(x)
    d = cos_sin.shape[1]
    by_head = x.reshape(len(x), x.shape[1] // max(d, 1), d)
    a, b = xp.split(by_head, 2, axis=2)
    cos, sin = xp.split(cos_sin[positions][:, None], 2, axis=2)  # each (R, 1, d / 2)
    if inverse:
        sin = -sin
    out[...] = xp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2).reshape(x.shape)
