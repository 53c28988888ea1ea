import numpy as np
import pytest

from fastseq import TimeEmbedding
from tests.helpers import assert_same_bits, normal


@pytest.mark.parametrize("bad", [3, -4, 10**17, 2**64 - 1])
def test_an_id_outside_the_table(bad):
    with pytest.raises(IndexError, match=f"xs holds id {bad}, but the embedding has 3 rows"):
        TimeEmbedding(normal(3, 2)).forward(np.array([[bad]]))


@pytest.mark.parametrize("bad", [3, 10**17])
def test_an_id_that_goes_bad_between_the_passes(bad, either_backend):
    layer, ids = TimeEmbedding(normal(3, 2)), np.array([[0, 1]])
    out = layer.forward(ids)
    layer.grads[0].fill(7)
    ids[0, 1] = bad
    with pytest.raises(IndexError, match=f"changed since forward, holds id {bad}"):
        layer.backward(out)
    assert (layer.grads[0] == 7).all()


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64])
def test_negative_ids_count_from_the_end(dtype, either_backend):
    W = normal(300, 2)
    layer = TimeEmbedding(W)
    assert_same_bits([layer.forward(np.array([[-1, -128, 5]], dtype))], [W[[299, 172, 5]]])
    assert layer.backward(np.ones((1, 3, 2))) is None
    assert np.flatnonzero(layer.grads[0][:, 0]).tolist() == [5, 172, 299]


@pytest.mark.parametrize("count", [2, 100, 4095, 4097, 100000])
@pytest.mark.parametrize("rows", [3, 5000])
def test_repeated_ids_add_up(count, rows, either_backend):
    layer, ids = TimeEmbedding(normal(rows, 17)), np.random.randint(0, rows, (1, count)) // 2
    layer.backward(np.ones_like(layer.forward(ids)))
    assert (layer.grads[0] == np.bincount(ids[0], minlength=rows)[:, None]).all()


def test_float_ids_are_refused():
    with pytest.raises(TypeError, match="xs must hold integers, not float64"):
        TimeEmbedding(normal(3, 2)).forward([[1.0]])


def test_assigning_w_replaces_the_table(compiled):
    layer = TimeEmbedding(normal(3, 2))
    layer.W = table = normal(3, 2)
    assert layer.params[0] is table and (layer.forward([[1]]) == table[1]).all()
