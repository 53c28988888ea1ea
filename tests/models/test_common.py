"""What holds for every model of the catalog."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import joblib
import numpy as np
import pytest

import fastseq
from fastseq.optim.frozen import is_frozen
from fastseq.optim.ties import find_ties
from tests.helpers import assert_close, assert_same_bits
from tests.models import catalog
from tests.models.catalog import FAMILIES, LENGTHS, TS, XS, V, both_passes, forward, laid_out_as

LANGUAGE_MODELS = laid_out_as(catalog.running_text, catalog.texts)
TRANSLATORS = laid_out_as(catalog.pairs)
ENCODERS = laid_out_as(catalog.tagged, catalog.classified, catalog.ended)


@pytest.fixture(params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


def train(model, batch, steps, optimizer=None):
    """-> each step's loss"""
    optimizer = optimizer or fastseq.Adam(0.02)
    losses = []
    for _ in range(steps):
        losses.append(forward(model, batch))
        model.backward()
        optimizer.update(*fastseq.remove_duplicate(model.params, model.grads))
    return losses


def through_joblib(model):
    file = io.BytesIO()
    joblib.dump(model, file)
    file.seek(0)
    return joblib.load(file)


def test_the_catalog_has_every_public_model():
    public = [getattr(fastseq, name) for name in fastseq.__all__]
    models = {kind for kind in public if isinstance(kind, type) and issubclass(kind, fastseq.BaseModel)}
    assert models - {type(family.make()) for family in FAMILIES.values()} == {
        fastseq.BaseModel,
        fastseq.PretrainedModel,
        fastseq.EncoderModel,
        fastseq.EncoderDecoderModel,
    }


def test_gradients_match_finite_differences(family):
    model = family.model(dtype=np.float64)
    batch = family.batch()
    fastseq.check_gradients(model, *batch.inputs, **batch.options)
    idle = "decoder.blocks.0.attention." if isinstance(model, fastseq.DETR) else ()  # whose values are all alike
    for name, grad in zip(model.named_grads(), both_passes(model, batch)[1:], strict=True):
        assert grad.dtype == np.float64 and (grad.any() or name.startswith(idle))


def test_float32_matches_float64(family, each_isa):
    model = family.model()
    exact = family.model(dtype=np.float64)
    for param, copied in zip(model.params, exact.params, strict=True):
        copied[...] = param
    for result, wanted in zip(both_passes(model, family.batch()), both_passes(exact, family.batch()), strict=True):
        assert_close(result, wanted, 1e-4)


@pytest.mark.parametrize("name", [*LANGUAGE_MODELS, *TRANSLATORS, *ENCODERS])
def test_a_padded_batch_is_the_sum_of_its_sequences(name, compiled):
    family = FAMILIES[name]
    model = family.model()
    model.set_training(False)

    def totals(batch):
        return [batch.scored * result for result in both_passes(model, batch)]

    alone = [totals(family.lay_out(XS[[n], :T], TS[[n], :T], LENGTHS[[n]])) for n, T in enumerate(LENGTHS)]
    for total, *shares in zip(totals(family.batch()), *alone, strict=True):
        assert_close(total, sum(shares), 1e-4)


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_language_model_decodes_as_it_predicts(name, compiled):
    model = FAMILIES[name].model()
    if hasattr(model, "mem_len"):
        model.mem_len = XS.shape[1]  # or decoding would forget what one pass still sees
    fastseq.check_decoding(model, XS)


@pytest.mark.parametrize("name", TRANSLATORS)
def test_a_translator_decodes_as_it_scores(name, compiled):
    model = FAMILIES[name].model()
    model.set_training(False)
    model.label_smoothing = 0
    sources = catalog.padded(XS, LENGTHS)
    decoding = model.start_decoding(sources)
    losses = [fastseq.SoftmaxWithLoss().forward(decoding.step(TS[:, t]), TS[:, t + 1]) for t in range(TS.shape[1] - 1)]
    assert_close(np.mean(losses), model.forward(sources, TS))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_joblib])
def test_a_copy_trains_and_loads_as_the_original_does(family, clone, tmp_path, compiled):
    model = family.model()
    batch = family.batch()
    expected = both_passes(model, batch)
    model.save_params(tmp_path / "start.safetensors")
    twin = clone(model)
    assert find_ties(twin.params) == find_ties(model.params)

    losses = train(twin, batch, 3)
    assert_same_bits(both_passes(model, batch), expected)
    assert losses == train(model, batch, 3) and losses[-1] != losses[0]
    twin.load_params(tmp_path / "start.safetensors")
    assert_same_bits(both_passes(twin, batch), expected)


def test_weights_that_are_assigned_are_the_ones_that_train(family, compiled):
    model = family.model()
    old = list(model.params)
    for i, param in enumerate(old):
        model.params[i] = param.copy()
    for param in old:
        param.fill(np.nan)
    losses = train(model, family.batch(), 50)
    assert losses[-1] < 0.9 * losses[0]
    assert find_ties(model.params) == find_ties(old)


def test_a_slice_of_the_lists_is_refused_and_freezing_does_its_job(family, compiled):
    model = family.model()
    batch = family.batch()
    sizes = [getattr(model, name, None) for name in ("vocab_size", "max_len")]
    loss = forward(model, batch)
    *others, last = model.params
    before = copy.deepcopy([*others, last])
    with pytest.raises(TypeError, match="call freeze"):
        model.params = model.params[-1:]
    model.freeze()
    model.unfreeze(list(model.named_params())[-1])
    assert [getattr(model, name, None) for name in ("vocab_size", "max_len")] == sizes
    assert train(model, batch, 2)[0] == loss
    assert_same_bits(others, before[:-1])
    assert (last != before[-1]).any()


def test_every_weight_has_a_name(family):
    model = family.model()
    assert list(map(id, model.named_params().values())) == list(map(id, model.params))
    assert list(map(id, model.named_grads().values())) == list(map(id, model.grads))
    assert list(model.named_params()) == list(model.named_grads())


def test_any_weights_may_be_frozen(family, compiled):
    model = family.model()
    batch = family.batch()
    loss, *whole = both_passes(model, batch)
    names = list(model.named_params())
    choose = np.random.default_rng(0)
    for frozen in names, names[:1], names[:-1], names[1:], *(choose.choice(names, len(names) // 2) for _ in range(3)):
        model.unfreeze()
        for name in frozen:
            model.freeze(name)
        assert all(is_frozen(model.named_grads()[name]) for name in frozen)
        assert both_passes(model, batch)[0] == loss
        for grad, wanted in zip(model.grads, whole, strict=True):
            assert_close(grad, 0 * wanted if is_frozen(grad) else wanted)

    model.unfreeze()
    model.freeze(names[-1])
    before = copy.deepcopy(model.params)
    train(model, batch, 2, fastseq.AdamW(weight_decay=0.5))
    unchanged = [np.array_equal(*pair) for pair in zip(before, model.params, strict=True)]
    assert unchanged == list(map(is_frozen, model.grads))


def test_no_backward_keeps_the_loss_and_refuses_a_backward(family, compiled):
    model = family.model()
    loss = forward(model, family.batch())
    with fastseq.no_backward():
        assert_close(forward(model, family.batch()), loss, 1e-6)
    with pytest.raises(RuntimeError, match="forward"):
        model.backward()


def interruptions(model, family):
    """Whatever a program may do with a model between its forward and its backward, on a batch of the same shape."""
    other = family.lay_out(TS, XS, LENGTHS)
    xs, ts, *rest = other.inputs

    def refused(*inputs):
        with pytest.raises((IndexError, ValueError)):
            model.forward(*inputs, *rest, **other.options)

    yield lambda: refused(xs + 99 if xs.dtype.kind == "i" else xs[:, 1:], ts)
    yield lambda: refused(xs, ts + 99)
    yield lambda: refused(xs, ts[:-1])
    if hasattr(model, "predict"):
        yield lambda: model.predict(xs, ts) if family.has_two_sides() else model.predict(xs, **other.images())
    if hasattr(model, "encode"):
        yield lambda: model.encode(xs)
    if family.has_two_sides():
        yield lambda: model.generate(xs, 0, 4)
        yield lambda: fastseq.beam_search(model, xs, 0, 1, 4)
    elif hasattr(model, "start_decoding"):
        yield lambda: fastseq.sample(model, xs % V, 1)


def test_backward_belongs_to_the_last_forward_or_raises(family, compiled):
    model = family.model()
    _, *expected = both_passes(model, family.batch())
    for interrupt in interruptions(model, family):
        forward(model, family.batch())
        interrupt()
        with suppress(RuntimeError):
            model.backward()
            assert_same_bits(model.grads, expected)
    assert_same_bits(both_passes(model, family.batch())[1:], expected)


@pytest.mark.parametrize("name", [*LANGUAGE_MODELS, *TRANSLATORS])
def test_four_threads_decode_from_one_model(name, compiled, eager_threads):
    model = FAMILIES[name].model()

    def decode(first):
        prompt = [first, V - 1 - first]
        decoding = model.start_decoding([prompt])
        scores = [decoding.step([t % V]) for t in range(20)]
        if name in TRANSLATORS:
            return [*scores, model.generate([prompt], 0, 10)]
        return [*scores, fastseq.sample(model, [prompt], 10, temperature=0)]

    alone = [decode(first) for first in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for together, expected in zip(pool.map(decode, range(4)), alone, strict=True):
            assert_same_bits(together, expected)
