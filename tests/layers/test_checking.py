"""`check_gradients` and `check_decoding` catch the slips that people make, and name the place."""

import copy

import numpy as np
import pytest

import fastseq
from tests.helpers import assert_same_bits, normal
from tests.layers.own_parts import Linear, Relay, RunningSum
from tests.models.catalog import LENGTHS, XS, V


class WrongInputGradient(Linear):
    def backward(self, dout):
        return 1.001 * super().backward(dout)


class OneWrongElement(Linear):
    def backward(self, dout):
        dx = super().backward(dout)
        self.grads[0][2, 1] = 0
        return dx


class NoReturn(Linear):
    def backward(self, dout):
        super().backward(dout)


class AddsToItsGradient(Linear):
    def backward(self, dout):
        before = self.grads[1].copy()
        dx = super().backward(dout)
        self.grads[1] += before
        return dx


class WritesOnItsInput(Linear):
    def forward(self, x):
        x *= 2
        return super().forward(x)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (WrongInputGradient, "gradient of input 0 is off"),
        (OneWrongElement, "gradient of params.0 is off"),
        (NoReturn, "backward returned None"),
        (AddsToItsGradient, "gradient of params.1 is off"),
        (WritesOnItsInput, "changed its input"),
    ],
)
def test_a_slip_in_a_layer_is_named(kind, message):
    with pytest.raises(AssertionError, match=message):
        fastseq.check_gradients(kind(normal(4, 3), normal(3)), normal(5, 4))


def language_model(part):
    fresh = fastseq.Fresh(4)
    return fastseq.LanguageModel(fresh.table(V), fastseq.Stack([fastseq.Residual(part, fresh.norm())]))


def test_a_slip_inside_a_model_is_named_by_its_path():
    with pytest.raises(AssertionError, match=r"body\.blocks\.0\.layer\.params\.0 is off"):
        fastseq.check_gradients(language_model(OneWrongElement(normal(4, 4), normal(4))), XS, XS)


class IgnoresOffsets(RunningSum):
    def forward(self, x, *, seq):
        return super().forward(x)


@pytest.mark.parametrize(
    ("kind", "message"), [(RunningSum, "wrap it in OverTime"), (IgnoresOffsets, "mixes sequences")]
)
def test_a_part_that_mixes_rows_is_caught(kind, message):
    with pytest.raises(AssertionError, match=rf"body\.blocks\.0\.layer \({kind.__name__}\) .*{message}"):
        fastseq.check_gradients(language_model(kind()), XS, XS, lengths=LENGTHS)


def test_a_check_leaves_the_layer_and_the_random_stream_alone():
    block = fastseq.EncoderBlock.create(4, 2, 6, dropout=0.5)
    xs = normal(2, 3, 4)
    before = copy.deepcopy([*block.params, *block.grads, xs])
    np.random.seed(3)
    fastseq.check_gradients(block, xs)
    assert np.random.random() == np.random.RandomState(3).random()
    assert_same_bits([*block.params, *block.grads, xs], before)


class ForgetsThePast(RunningSum):
    uses_cache = True

    def forward(self, x, *, seq):
        return seq.pack(super().forward(seq.unpack(x)))


class KeepsItsOwnPast(ForgetsThePast):
    """Right, until a beam search reorders the sequences."""

    uses_cache = True

    def forward(self, x, *, seq):
        sums = seq.unpack(super().forward(x, seq=seq)) + (self.last if seq.positions[0] else 0)
        self.last = sums[:, -1:]
        return seq.pack(sums)


@pytest.mark.parametrize("make", [ForgetsThePast, KeepsItsOwnPast, lambda: fastseq.Fresh(4).attention(2, causal=False)])
def test_a_part_that_cannot_decode_is_caught(make):
    with pytest.raises(AssertionError, match="decoding's logits after step"):
        fastseq.check_decoding(language_model(make()), XS)


@pytest.mark.parametrize("options", [{}, {"lengths": LENGTHS}])
def test_a_batch_is_packed_for_a_layer_that_takes_rows(options):
    class ByRows(RunningSum):
        def forward(self, x, *, seq):
            self.seq = seq
            return seq.pack(super().forward(seq.unpack(x)))

        def backward(self, dout):
            return self.seq.pack(super().backward(self.seq.unpack(dout)))

    for layer in ByRows(), fastseq.OverTime(RunningSum()), fastseq.Sequential(ByRows(), fastseq.MeanPooling()):
        fastseq.check_gradients(layer, normal(3, 5, 4), **options)
    with pytest.raises(AssertionError, match="mixes sequences"):
        fastseq.check_gradients(IgnoresOffsets(), normal(3, 5, 4), **options)
    with pytest.raises(AssertionError, match="wrap it in OverTime"):
        fastseq.check_gradients(RunningSum(), normal(3, 5, 4), lengths=LENGTHS)


def test_a_part_that_a_list_made_by_hand_lacks_is_caught():
    holder = Relay(Linear(normal(4, 3), normal(3)))
    holder.layer = Linear(normal(4, 3), normal(3))
    with pytest.raises(AssertionError, match=r"weights of layer \(Linear\) are used, but are not in params"):
        fastseq.check_gradients(holder, normal(5, 4))
