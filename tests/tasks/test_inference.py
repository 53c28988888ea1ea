"""What only infers saves nothing for backward, and asks a model for its sizes."""

from types import SimpleNamespace

import numpy as np
import pytest

from fastseq import TextGenerator, Translator
from fastseq.layers.modes import saves_for_backward
from tests.helpers import FIXTURES


def watched(model, method, monkeypatch):
    """-> for each call, whether layers would save"""
    modes, original = [], getattr(type(model), method)

    def watching(*arguments, **options):
        modes.append(saves_for_backward())
        return original(*arguments, **options)

    monkeypatch.setattr(type(model), method, watching)
    return modes


def test_a_translator_saves_only_to_show_attention(monkeypatch):
    translator = Translator.load(FIXTURES / "translator_v1")
    searches = watched(translator.model, "start_decoding", monkeypatch)
    translator.translate(["the cat"])
    np.testing.assert_allclose(translator.attention("the cat").weights.sum(axis=-1), 1, rtol=1e-5)
    assert searches == [False, False]


def test_a_generator_saves_nothing(tmp_path, monkeypatch):
    generator = TextGenerator.load(FIXTURES / "language_model_v1")
    (tmp_path / "text").write_text("吾輩は猫である。", encoding="utf-8")
    modes = [watched(generator.model, method, monkeypatch) for method in ("forward", "start_decoding")]
    generator.evaluate(tmp_path / "text")
    generator.generate("吾輩", 2)
    generator.generate_batch(["吾輩"], 2)
    assert set(modes[0]) == {False} == set(modes[1])


@pytest.mark.parametrize(("sizes", "time_size"), [({"max_len": 9}, 9), ({"max_len": None}, 64), ({}, 64)])
def test_a_generator_asks_its_model_for_its_sizes(sizes, time_size):
    assert TextGenerator(SimpleNamespace(vocab_size=3, **sizes), "abc").time_size == time_size
    for model in SimpleNamespace(vocab_size=2, **sizes), SimpleNamespace(params=[np.ones((2, 5))]):
        with pytest.raises(ValueError, match="has 3 tokens, but the model 2"):
            TextGenerator(model, "abc")
