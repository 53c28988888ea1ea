"""A family from outside the package: a config, a model and one registration."""

import dataclasses
import json

import pytest

import fastseq
from fastseq.models import registry
from tests.helpers import FIXTURES, assert_same_bits, lively
from tests.models.catalog import FAMILIES, XS


@dataclasses.dataclass(kw_only=True)
class TinyConfig(fastseq.ModelConfig):
    vocab_size: int
    d_model: int = 8
    gain: float = 1.5

    model_types = ("tiny",)
    keys = {"vocab_size": "vocab_size", "hidden_size": "d_model", "gain": "gain"}  # noqa: RUF012
    supported = {"sliding_window": []}  # noqa: RUF012


class Tiny(fastseq.LanguageModel, fastseq.PretrainedModel):
    config_class = TinyConfig

    def __init__(self, vocab_size, *, init_std=0.02, **settings):
        self.config = TinyConfig(vocab_size=vocab_size, **settings)
        fresh = fastseq.Fresh(self.config.d_model, init_std, bias=False)
        body = fastseq.Residual(fresh.attention(2, causal=True), fresh.rms_norm())
        super().__init__(fresh.table(vocab_size, scale=self.config.gain), body)

    def checkpoint_views(self, arrays):
        names = {"embed.weight": "table.W", "norm": "body.norm", "o_proj": "body.layer.out_proj"}
        qkv = fastseq.joined_views(arrays, "body.layer.qkv", ["q_proj", "k_proj", "v_proj"])
        return fastseq.layer_views(arrays, names) | qkv


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    model = lively(Tiny(400, gain=2.5))
    model.save_pretrained(tmp_path)
    return model


def test_it_opens_everywhere_once_it_is_registered(saved, tmp_path, compiled):
    with pytest.raises(ValueError, match="has the architecture 'tiny'"):
        fastseq.from_pretrained(tmp_path)
    fastseq.register_family(Tiny)
    model = fastseq.from_pretrained(tmp_path)
    assert model.config == saved.config == TinyConfig(vocab_size=400, gain=2.5)
    assert_same_bits([model.predict(XS)], [saved.predict(XS)])
    fastseq.add_lora(model, targets=["q_proj"])
    assert model.body.layer.qkv.columns == [range(8)]

    fastseq.Tokenizer.load(FIXTURES / "language_model_v1" / "tokenizer.json").save_pretrained(tmp_path)
    generator = fastseq.TextGenerator.load(tmp_path, weights="int8")
    assert isinstance(generator.model, Tiny) and isinstance(generator.generate("吾輩", max_tokens=3), str)


def test_an_installed_package_registers_it_by_an_entry_point(saved, tmp_path, monkeypatch):
    package = tmp_path / "site" / "tiny-1.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: tiny\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[fastseq.families]\ntiny = {__name__}:Tiny\n")
    monkeypatch.syspath_prepend(package.parent)
    assert type(fastseq.from_pretrained(tmp_path)) is Tiny


def test_a_key_that_it_does_not_support_is_refused(saved, tmp_path):
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"sliding_window": 4}))
    with pytest.raises(ValueError, match="sliding_window = 4"):
        Tiny.from_pretrained(tmp_path)


def test_what_is_not_a_family_is_refused():
    for other in fastseq.Transformer, fastseq.PretrainedModel, "tiny":
        with pytest.raises(TypeError, match="config_class"):
            fastseq.register_family(other)


def test_a_changed_model_is_exported_once_its_config_says_so(tmp_path, compiled):
    model = FAMILIES["llama"].model()
    del model.stack.blocks[1]
    with pytest.raises(ValueError, match=r"no stack\.blocks\.1; .* set it in model\.config"):
        model.save_pretrained(tmp_path)
    model.config.n_layers = 1
    model.grow_vocabulary(9)
    model.save_pretrained(tmp_path)
    assert_same_bits([fastseq.from_pretrained(tmp_path).predict(XS)], [model.predict(XS)])


@pytest.mark.parametrize("fault", [lambda views: {}, lambda views: {name: x.copy() for name, x in views.items()}])
def test_a_weight_without_a_view_is_refused(fault, saved, tmp_path, monkeypatch):
    usual = Tiny.checkpoint_views
    monkeypatch.setattr(Tiny, "checkpoint_views", lambda model, arrays: fault(usual(model, arrays)))
    for call in saved.save_pretrained, Tiny.from_pretrained:
        with pytest.raises(ValueError, match=r"no view of table\.W"):
            call(tmp_path)


def test_a_field_without_a_key_is_refused(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(TinyConfig, "keys", {"vocab_size": "vocab_size"})
    with pytest.raises(ValueError, match="gain would be lost"):
        saved.save_pretrained(tmp_path)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_it_is_fine_tuned(method, saved, tmp_path, compiled):
    fastseq.register_family(Tiny)
    fastseq.Tokenizer.load(FIXTURES / "language_model_v1" / "tokenizer.json").save_pretrained(tmp_path)
    examples = [{"text": "吾輩は猫である" * (1 + i % 3)} for i in range(20)]
    settings = {"training": {"max_steps": 2}}
    tuned = fastseq.finetune(tmp_path, examples, tmp_path / "run", method=method, settings=settings, progress=False)
    assert (tuned.model.predict(XS) != saved.predict(XS)).any()
