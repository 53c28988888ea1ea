"""What holds for every public layer."""

import copy
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import fastseq
from tests.helpers import assert_close, assert_same_bits
from tests.layers.catalog import EXAMPLES, backward, both_passes, forward, upstream
from tests.layers.layouts import DISGUISES

# Arguments, and the layers that may go without.
OPTIONAL = {"mask": object, "memory": fastseq.MultiHeadAttention, "shortcut": object}
# These are checked inside the layers that hold them.
PARTS_OF_OTHERS = {"Layer", "ALiBi", "BucketBias", "QueryStart", "CrossAttention", "TiedLookup", "ClassToken"}


@pytest.fixture(params=EXAMPLES.values(), ids=list(EXAMPLES))
def example(request):
    return request.param


def test_the_catalog_has_every_public_layer():
    public = [getattr(fastseq, name) for name in fastseq.__all__]
    layers = {
        x.__name__
        for x in public
        if hasattr(x, "backward") and not x.__module__.startswith(("fastseq.models", "fastseq.book.models"))
    }
    assert layers - PARTS_OF_OTHERS - {"AuxiliaryLoss"} == set(EXAMPLES) - {"MatchingLoss"}


def test_gradients_match_finite_differences(example):
    layer, arguments = example.layer(np.float64), example.arguments(np.float64)
    dout = upstream(forward(layer, arguments))
    gradients = backward(layer, dout) + layer.grads
    idle = layer.biases.params[2:] if type(layer) is fastseq.TwoWayAttention else []  # within one segment
    for x, gradient in zip([x for x in arguments if x.dtype == np.float64] + layer.params, gradients, strict=True):
        assert gradient.dtype == np.float64
        estimate = np.zeros_like(x)
        for index in np.ndindex(x.shape):
            for step in 1e-6, -1e-6:
                x[index] += step
                estimate[index] += np.sum(forward(layer, arguments) * dout) / (2 * step)
                x[index] -= step
        assert np.abs(estimate).max() > 0.01 or any(x is weight for weight in idle)
        assert_close(gradient, estimate, 1e-7)


def test_float32_matches_float64(example, each_isa):
    expected = both_passes(example.layer(np.float64), example.arguments(np.float64))
    for result, wanted in zip(both_passes(example.layer(), example.arguments()), expected, strict=True):
        assert result.ndim == 0 or result.dtype == np.float32
        assert_close(result, wanted)


def test_params_are_the_callers_and_grads_keep_their_identity(example, either_backend):
    weights = example.weights()
    layer = example.make(*weights)
    assert isinstance(layer.params, list) and isinstance(layer.grads, list)
    grads = list(layer.grads)
    assert [g.shape for g in grads] == [w.shape for w in weights] and not any(g.any() for g in grads)
    first = both_passes(layer, example.arguments())
    for grad in grads:
        grad.fill(np.nan)
    assert_same_bits(both_passes(layer, example.arguments()), first)
    assert [id(x) for x in layer.params + layer.grads] == [id(x) for x in weights + grads]


def test_weights_changed_in_place_are_seen(example, compiled):
    layer = example.layer()
    forward(layer, example.arguments())
    for weight in layer.params:
        weight *= 0.5
    fresh = example.make(*(0.5 * w for w in example.weights()))
    assert_same_bits(both_passes(layer, example.arguments()), both_passes(fresh, example.arguments()))


def test_constructing_draws_nothing(example):
    example.layer()
    assert np.random.random() == np.random.RandomState(0).random()


def test_inputs_are_left_alone(example, either_backend):
    layer, arguments = example.layer(), example.arguments()
    out = forward(layer, arguments)
    dout = upstream(out)
    backward(layer, dout)
    assert_same_bits([*arguments, *layer.params, dout], [*example.arguments(), *example.weights(), upstream(out)])


def test_results_belong_to_the_caller(example, either_backend):
    expected = both_passes(example.layer(), example.arguments())
    layer = example.layer()
    out = forward(layer, example.arguments())
    dout = upstream(out)
    for result in [out, *backward(layer, dout)]:
        if result.ndim:
            result.fill(np.nan)
    kept = backward(layer, dout)
    assert_same_bits(kept + layer.grads, expected[1:])
    both_passes(layer, [-x if x.dtype.kind == "f" else x for x in example.arguments()])
    assert_same_bits(kept, expected[1 : 1 + len(kept)])


def test_ids_labels_and_masks_may_be_reused_after_forward(example, either_backend):
    layer, arguments = example.layer(), example.arguments()
    dout = upstream(forward(layer, arguments))
    for x in arguments:
        if x.dtype.kind != "f":
            x.fill(1)
    assert_same_bits(backward(layer, dout) + layer.grads, both_passes(example.layer(), example.arguments())[1:])


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_any_layout_gives_the_plain_result(example, disguise, either_backend):
    layer = example.make(*map(disguise, example.weights()))
    results = both_passes(layer, list(map(disguise, example.arguments())), disguise)
    for result, wanted in zip(results, both_passes(example.layer(), example.arguments()), strict=True):
        assert result.dtype == wanted.dtype
        assert_close(result, wanted, 1e-6)


def test_inputs_are_converted_to_the_layers_type(example, compiled):
    arguments = example.arguments(np.float64) if example.weight_shapes else example.arguments()
    results = both_passes(example.layer(), arguments, lambda dout: dout.astype(np.float64))
    assert_same_bits(results, both_passes(example.layer(), example.arguments()))


def test_lists_are_accepted(example):
    arguments = example.arguments(np.float64)
    results = both_passes(example.layer(np.float64), [x.tolist() for x in arguments], np.ndarray.tolist)
    assert_same_bits(results, both_passes(example.layer(np.float64), arguments))


def test_empty_input_gives_zero_gradients(example, either_backend):
    for axis in example.free_axes:
        layer = example.layer()
        both_passes(layer, example.arguments())
        results = both_passes(layer, [x if x.dtype == bool else x.take([], axis) for x in example.arguments()])
        assert not any(np.any(result) for result in results)


def test_backward_before_forward(example):
    with pytest.raises(RuntimeError, match="backward was called before forward"):
        backward(example.layer(), (1, 1))


class DeviceArray:
    """Just enough of a CuPy array to be recognised as one."""

    device = SimpleNamespace(id=0)

    def __init__(self, x):
        self.shape, self.ndim, self.dtype, self.size = x.shape, x.ndim, x.dtype, x.size


def test_a_bad_argument_is_named_and_changes_nothing(example, compiled):
    layer = example.layer()
    expected = both_passes(layer, example.arguments())
    for position, name in enumerate(example.inputs):
        good = example.arguments()[position]
        for bad in None, "text", good.astype(complex), good[None, None, None, None], [[1], [1, 2]]:
            if bad is None and isinstance(layer, OPTIONAL.get(name, ())):
                continue
            if example.any_rank and getattr(bad, "dtype", None) == good.dtype:
                continue
            arguments = example.arguments()
            arguments[position] = bad
            with pytest.raises((TypeError, ValueError), match=rf"^{name} "):
                layer.forward(*arguments)
    checks_late = isinstance(layer, fastseq.Sequential | fastseq.FeedForward | fastseq.GatedFeedForward)
    if checks_late:
        # It leaves the checks to its children, so its pass had begun.
        with pytest.raises(RuntimeError, match="needs forward"):
            backward(layer, upstream(expected[0]))
        forward(layer, example.arguments())
    for bad in "no", np.ones((2, 9, 9), np.float32):
        with pytest.raises((TypeError, ValueError), match=r"^(dout|dhs|dh_next|da|dc) "):
            backward(layer, bad)
    if not (checks_late or isinstance(layer, fastseq.Reuse)):  # their backward had begun
        assert_same_bits(layer.grads, expected[len(expected) - len(layer.grads) :])
    assert_same_bits(backward(layer, upstream(expected[0])) + layer.grads, expected[1:])


@pytest.mark.parametrize("example", [x for x in EXAMPLES.values() if x.weight_shapes])
def test_a_bad_weight_is_named(example):
    for position, name in enumerate(example.weight_shapes):
        good = example.weights()[position]
        for bad in good.tolist(), good.astype(int), good[None]:
            weights = example.weights()
            weights[position] = bad
            with pytest.raises((TypeError, ValueError), match=rf"^{name.partition('#')[0]} "):
                example.make(*weights)


@pytest.mark.parametrize("example", [x for x in EXAMPLES.values() if x.weight_shapes])
def test_a_replaced_gradient_array_is_checked(example):
    layer = example.layer()
    with pytest.raises(ValueError, match=r"grads\[-1\] has shape"):
        layer.grads[-1] = np.zeros(99, np.float32)
    own = layer.grads[-1] = np.full_like(layer.grads[-1], np.nan)
    both_passes(layer, example.arguments())
    assert np.isfinite(own).all()


@pytest.mark.parametrize(
    ("layer", "position"),
    [("TimeAffine", 0), ("TimeLSTM", 0), ("TimeAffineSoftmaxWithLoss", 0), ("ScaledDotProductAttention", 3)],
)
def test_arrays_on_different_devices(monkeypatch, layer, position):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=DeviceArray))
    example = EXAMPLES[layer]
    arguments = example.arguments()
    arguments[position] = DeviceArray(arguments[position])
    with pytest.raises(ValueError, match=rf"^{list(example.inputs)[position]} is on cuda:0, .* on cpu"):
        example.layer().forward(*arguments)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_used_layer_can_be_copied(example, clone, compiled):
    layer = example.layer()
    expected = both_passes(layer, example.arguments())
    assert_same_bits(both_passes(clone(layer), example.arguments()), expected)
    assert repr(layer).startswith(f"{type(layer).__name__}(")
