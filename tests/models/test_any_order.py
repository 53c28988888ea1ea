"""Every model, through random orders of what a program may do. Each gradient is right, or the call raises."""

import copy
import pickle
import random
from contextlib import suppress

import pytest

import fastseq
from fastseq.optim.frozen import is_frozen
from tests.helpers import assert_close
from tests.models import catalog
from tests.models.catalog import FAMILIES, LENGTHS, TS, XS


class Driver:
    """Beside the model it keeps a twin, which only ever runs a forward and then its backward."""

    def __init__(self, family, choose, path):
        self.family, self.choose, self.path = family, choose, path
        self.model = family.model()
        self.twin = family.model()
        self.expected = None  # the gradients of the last forward that finished
        self.checked = 0
        family.model(seed=1).save_params(path)

    def _batch(self):
        return self.family.lay_out(*self.choose.sample([XS, TS], 2), LENGTHS)

    def forward(self):
        batch = self._batch()
        for own, param in zip(self.twin.params, self.model.params, strict=True):
            own[...] = param
        loss, *self.expected = catalog.both_passes(self.twin, batch)
        assert_close(catalog.forward(self.model, batch), loss)

    def backward(self):
        with suppress(RuntimeError):
            self.model.backward()
            assert self.expected is not None
            for grad, wanted in zip(self.model.grads, self.expected, strict=True):
                assert_close(grad, 0 * wanted if is_frozen(grad) else wanted)
            self.checked += 1

    def refused_forward(self):
        xs, ts, *rest = self._batch().inputs
        bad_xs, bad_ts = (xs + 99, ts), (xs, ts + 99)
        with pytest.raises(IndexError):
            self.model.forward(*self.choose.choice([bad_xs if xs.dtype.kind == "i" else bad_ts, bad_ts]), *rest)

    def forward_for_no_backward(self):
        with fastseq.no_backward():
            catalog.forward(self.model, self._batch())

    def predict(self):
        xs, ts, *_ = self._batch().inputs
        if hasattr(self.model, "predict"):
            self.model.predict(xs, *[ts] * self.family.has_two_sides(), **self._batch().images())

    def decode(self):
        xs = self.family.lay_out(TS, XS, LENGTHS).inputs[0]
        if self.family.has_two_sides():
            self.choose.choice([fastseq.greedy_search, fastseq.beam_search])(self.model, xs, 0, 1, 4)
        elif hasattr(self.model, "start_decoding"):
            fastseq.sample(self.model, TS, 2)
        elif hasattr(self.model, "encode"):
            self.model.encode(xs)

    def save(self):
        self.model.save_params(self.path.with_name("own.safetensors"))

    def load(self):
        self.model.load_params(self.choose.choice(sorted(self.path.parent.glob("*.safetensors"))))

    def freeze(self):
        self.model.freeze(self.choose.choice(["*", *self.model.named_params()]))

    def unfreeze(self):
        self.model.unfreeze(self.choose.choice(["*", "*", "*", self.choose.choice(list(self.model.named_params()))]))

    def copy(self):
        self.model = self.choose.choice([copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])(self.model)


CALLS = [
    "refused_forward",
    "forward_for_no_backward",
    "predict",
    "decode",
    "save",
    "load",
    "freeze",
    "unfreeze",
    "copy",
]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_gradient_is_right_or_the_call_raises(name, tmp_path, compiled):
    choose = random.Random(name)
    driver = Driver(FAMILIES[name], choose, tmp_path / "other.safetensors")
    for call in choose.choices(["forward"] * 7 + ["backward"] * 7 + CALLS, k=300):
        getattr(driver, call)()
    assert driver.checked > 20
