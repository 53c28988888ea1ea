import copy

import numpy as np
import pytest

import fastseq
from tests.helpers import assert_close, assert_same_bits, normal
from tests.models.catalog import FAMILIES, both_passes


def one_block(*shape, dtype=np.float32):
    return fastseq.Stack([fastseq.Affine(normal(*shape, dtype=dtype), normal(shape[1], dtype=dtype))])


@pytest.mark.parametrize("shape", [(8, 8), (5, 40), (70, 9), (1, 6)])
@pytest.mark.parametrize("size", [1e-5, 1, 1e6])
def test_a_matrix_moves_by_its_momentum_with_equal_singular_values(shape, size, either_backend):
    model = one_block(*shape)
    W, b = model.params
    twin = b.copy()
    optimizer = fastseq.Muon(model, 0.1, 0.5, 0.9, 0.3)
    adamw = fastseq.AdamW(0.1, 0.5, 0.9, 0.3)
    total = 0
    U, _, V = np.linalg.svd(normal(*shape), full_matrices=False)
    for _ in range(3):
        grad = size * (U * np.random.uniform(0.2, 1, len(V))) @ V + size * 0.01 * normal(*shape)
        total = 0.5 * total + grad
        left, _, right = np.linalg.svd(grad + 0.5 * total, full_matrices=False)
        before = 0.97 * W
        optimizer.update([W, b], [grad, grad[0]])
        adamw.update([twin], [grad[0]])
        assert np.linalg.norm((before - W) / (0.02 * max(shape) ** 0.5) - left @ right, 2) < 0.041
    assert_same_bits([b], [twin])


@pytest.mark.parametrize("size", [0, 1e-30, 1e-20, 1e-12, 1e-10])
def test_a_gradient_of_nearly_nothing_gives_no_large_step(size, compiled):
    model = one_block(6, 9)
    before = model.params[0].copy()
    fastseq.Muon(model, 0.01, weight_decay=0).update(model.params, [size * normal(6, 9), normal(9)])
    assert_close(model.params[0], before, 0.003)


def test_it_trains_a_model_with_frozen_parts_and_resumes(tmp_path, compiled):
    family = FAMILIES["llama"]
    model = family.model()
    model.freeze("*blocks.0.attention*")
    twin = copy.deepcopy(model)
    first = both_passes(model, family.batch())[0]
    batches = [family.batch().inputs]

    def train(which, steps, **options):
        fastseq.fit(
            which, fastseq.Muon(which, 0.05), batches, fastseq.TrainingPlan(max_steps=steps), progress=False, **options
        )

    train(model, 20)
    train(twin, 10, out=tmp_path)
    train(twin, 20, out=tmp_path, resume=True)
    assert_same_bits(twin.params, model.params)
    assert both_passes(model, family.batch())[0] < 0.7 * first


def test_a_list_that_is_not_its_models_is_refused():
    model = one_block(3, 4)
    with pytest.raises(ValueError, match="Muon's model had 2"):
        fastseq.Muon(model).update(model.params[:1], model.grads[:1])
    with pytest.raises(ValueError, match=r"params\[0\] has shape"):
        fastseq.Muon(model).update(model.params[::-1], model.grads[::-1])
    with pytest.raises(ValueError, match="no matrix"):
        fastseq.Muon(fastseq.Rnnlm(5, 3, 3))
    with pytest.raises(TypeError, match="first argument"):
        fastseq.Muon(0.01)
