"""The binding is the last guard before raw memory, so it must refuse what the layers would have refused."""

import numpy as np
import pytest

from fastseq.backends import cpu
from fastseq.backends.contract import AdamStep, AttentionProblem, Decay, Descent
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.weights.rounding import compressed


def ones(*shape):
    return np.ones(shape, np.float32)


def attend(**options):
    x = ones(1, 1, 4, 2)
    cpu.attention_forward(AttentionProblem(x, x, x, 1.0)._replace(**options), ones(1, 1, 4, 2))


def attend_to_cache(heads, width, distance_bias=None):
    cpu.cached_attention(ones(1, 6), ones(heads, 2, width), np.array([[0, 1]]), 3, 1.0, distance_bias)


def draw(point, choices):
    kernels.distinct_draws(np.array([[point]]), np.ones(1), np.array(choices), np.array([1]), np.ones((1, 1), np.int32))


def transpose(first, columns, depth=2):
    codes = compressed("W", ones(2, 16), "int8").codes
    kernels.transpose_quantized(codes, first, compressed("W", ones(columns, depth), "int8").codes)


ADAM = AdamStep(1, 1, 0.9, 0.9, 1)
BAD_CALLS = {
    "inner size": lambda: kernels.matmul(ones(2, 3), ones(4, 2), ones(2, 2)),
    "output size": lambda: kernels.matmul(ones(2, 3), ones(3, 2), ones(1, 2)),
    "bias size": lambda: kernels.matmul(ones(2, 3), ones(3, 2), ones(2, 2), ones(1)),
    "axes": lambda: kernels.matmul(ones(3), ones(3, 2), ones(1, 2)),
    "type": lambda: kernels.matmul(np.ones((1, 1)), ones(1, 1), ones(1, 1)),
    "byte order": lambda: kernels.matmul(np.ones((1, 1), np.dtype("f").newbyteorder()), ones(1, 1), ones(1, 1)),
    "alignment": lambda: kernels.matmul(np.ndarray((1, 3), "f", bytearray(13), 1), ones(3, 1), ones(1, 1)),
    "strides": lambda: kernels.matmul(ones(4, 6)[::2, ::2], ones(3, 2), ones(2, 2)),
    "read-only": lambda: kernels.update([Decay(2)], [np.frombuffer(bytes(8), "f")], (), ()),
    "transposed columns": lambda: transpose(1, 16),
    "first transposed column": lambda: transpose(-1, 16),
    "transposed strips": lambda: transpose(0, 16, depth=17),
    "none": lambda: kernels.update([Decay(2)], [None], (), ()),
    "gathered id": lambda: kernels.gather(ones(3, 2), np.array([[3]]), ones(1, 2)),
    "id late in a bag": lambda: kernels.bag_dots(ones(3, 2), np.array([[0, 3]]), ones(1, 2), ones(1, 2)),
    "bag weights": lambda: kernels.bag_sums(ones(3, 2), np.array([[0, 1]]), ones(1, 1), ones(1, 2)),
    "scattered id": lambda: kernels.scatter(ones(3, 2), np.array([[-1]]), None, ones(1, 2)),
    "stale row": lambda: kernels.sparse_scatter(ones(3, 2), np.array([[0]]), ones(1, 1), ones(1, 2), np.array([3])),
    "point past the table": lambda: draw(1.0, [0, 0]),
    "point of NaN": lambda: draw(np.nan, [0, 0]),
    "too few choices": lambda: draw(0.5, [0]),
    "label": lambda: kernels.loss_in_place(ones(1, 2), np.array([2]), 0, np.ones(1)),
    "cell memory": lambda: kernels.recurrence_forward(
        ("lstm", ones(1, 4), ones(1, 2, 4), ones(1, 2, 1), None), [None] * 2, ones(1, 2, 1), [ones(1, 1)] * 2
    ),
    "last state": lambda: kernels.recurrence_forward(
        ("tanh", ones(1, 1), ones(1, 2, 1), ones(1, 2, 1), None), [None], ones(1, 2, 1), [None]
    ),
    "optimizer state": lambda: kernels.update([ADAM], [ones(3)], [ones(3)], [[ones(2)], [ones(3)]]),
    "absent state": lambda: kernels.update([ADAM], [ones(3)], [ones(3)], [[ones(3)]]),
    "updated row": lambda: kernels.update([Descent(1, 1)], [ones(3, 2)], [ones(3, 2)], (), [np.array([3])]),
    "small label": lambda: kernels.small_loss(np.ones((1, 2)), np.array([2])),
    "falling offsets": lambda: attend(query_offsets=np.array([0, 3, 2, 4]), key_offsets=np.array([0, 1, 2, 4])),
    "short offsets": lambda: attend(query_offsets=np.array([0, 3]), key_offsets=np.array([0, 4])),
    "mask size": lambda: attend(mask=np.ones((1, 1, 4, 3), bool)),
    "key heads": lambda: attend(k=ones(1, 2, 4, 2), v=ones(1, 2, 4, 2)),
    "no key heads": lambda: attend(k=ones(1, 0, 4, 2), v=ones(1, 0, 4, 2)),
    "short distance bias": lambda: attend(distance_bias=ones(1, 5)),
    "even distance bias": lambda: attend(distance_bias=ones(1, 8)),
    "cached key heads": lambda: attend_to_cache(4, 2),
    "cached values": lambda: attend_to_cache(3, 2),
    "slot to store in": lambda: cpu.store_in_cache(ones(2, 3, 4), np.array([3]), ones(1, 8)),
    "strips of bfloat16": lambda: kernels.round_to_bfloat16(ones(2, 17), np.zeros((1, 8, 16), np.uint32)),
    "cached width": lambda: attend_to_cache(2, 3),
    "cached distance bias": lambda: attend_to_cache(2, 2, ones(3, 1)),
    "position": lambda: kernels.rotate(ones(1, 4), ones(3, 4), np.array([3]), False, ones(1, 4)),
    "odd head": lambda: kernels.rotate(ones(1, 3), ones(3, 3), np.array([0]), False, ones(1, 3)),
    "part of a head": lambda: kernels.rotate(ones(1, 6), ones(3, 4), np.array([0]), False, ones(1, 6)),
    "odd gate": lambda: cpu.gate(ones(2, 3), "relu"),
    "factors' gradient": lambda: kernels.activate_backward("relu", *[ones(1, 2)] * 4, None),
    "threads": lambda: kernels.set_threads(10**6),
}


@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_raises(call):
    with pytest.raises((TypeError, ValueError, IndexError)):
        call()
