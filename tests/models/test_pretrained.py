"""Tiny checkpoints, against what `transformers` computed from them (tools/record_pretrained.py)."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from fastseq import GPT, Bert, Tokenizer
from tests.helpers import FIXTURES, assert_close, assert_same_bits

SAVED = FIXTURES / "pretrained"


def recorded(name):
    results = load_file(SAVED / name / "results.safetensors")
    return results | {"labels": np.maximum(results["labels"], -1), "real": results["mask"] == 1}


@pytest.fixture
def edited(tmp_path):
    def load(name, change=lambda tensors: tensors, **config):
        folder = shutil.copytree(SAVED / name, tmp_path / name, dirs_exist_ok=True)
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
        save_file(change(load_file(SAVED / name / "model.safetensors")), folder / "model.safetensors")
        return (GPT if name == "gpt2" else Bert).from_pretrained(folder)

    return load


def test_gpt2_gives_the_recorded_scores_loss_and_gradient(either_backend):
    model, r = GPT.from_pretrained(SAVED / "gpt2"), recorded("gpt2")
    scores = model.predict(r["ids"], r["real"].sum(axis=1))
    assert_close(scores[r["real"]], r["scores"][r["real"]], 3e-6)
    assert not scores[~r["real"]].any()
    assert_close(model.forward(r["ids"][:, :-1], r["labels"][:, 1:], train_flg=False), r["loss"])
    model.backward()
    assert_close(model.grads[0], r["dwords"])


@pytest.mark.parametrize("head", ["masked", "token", "sequence"])
def test_bert_gives_the_recorded_scores_loss_and_gradient(head, either_backend):
    model, r = Bert.from_pretrained(str(SAVED / head)), recorded(head)
    real = slice(None) if head == "sequence" else r["real"]
    assert model.head == head
    assert_close(model.predict(r["ids"], r["mask"], r["types"])[real], r["scores"][real], 3e-6)
    assert_close(model.forward(r["ids"], r["labels"], r["mask"], r["types"], train_flg=False), r["loss"])
    model.backward()
    assert_close(model.grads[0], r["dwords"])


def test_the_record_tells_the_forms_of_gelu_apart(edited):
    r = recorded("gpt2")
    with pytest.raises(AssertionError):
        assert_close(edited("gpt2", activation_function="gelu").predict(r["ids"])[0], r["scores"][0], 3e-6)


def test_older_names_and_leftovers_load(edited):
    def older_bert(tensors):
        renamed = {
            k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x for k, x in tensors.items()
        }
        return renamed | {"bert.embeddings.position_ids": np.arange(7), "cls.seq_relationship.bias": np.ones(2)}

    def older_gpt2(tensors):
        extra = {"h.0.attn.bias": np.tri(7, dtype=bool), "lm_head.weight": tensors["transformer.wte.weight"]}
        return {key.removeprefix("transformer."): x for key, x in tensors.items()} | extra

    assert_same_bits(edited("masked", older_bert).params, edited("masked").params)
    assert_same_bits(edited("gpt2", older_gpt2).params, edited("gpt2").params)
    halves = edited("gpt2", lambda tensors: {key: x.astype(np.float16) for key, x in tensors.items()})
    assert halves.params[0].dtype == np.float32
    assert_close(halves.params[0], edited("gpt2").params[0], 1e-3)


def test_another_head_is_fresh_over_the_same_encoder():
    r, saved = recorded("masked"), Bert.from_pretrained(SAVED / "masked")
    for options, shape in [({"n_classes": 4}, (2, 4)), ({"head": "token", "n_classes": 2}, (2, 6, 2))]:
        model = Bert.from_pretrained(SAVED / "masked", **options)
        assert_same_bits([model.encode(r["ids"])], [saved.encode(r["ids"])])
        assert model.predict(r["ids"]).shape == shape and model.predict(r["ids"]).all()
    assert Bert.from_pretrained(SAVED / "token", head="none").head == "none"


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gpt2", "model_type", "llama"),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "tie_word_embeddings", False),
        ("gpt2", "activation_function", "quick_gelu"),
        ("gpt2", "n_layer", 10**9),
        ("gpt2", "architectures", ["GPT2DoubleHeadsModel"]),
        ("masked", "position_embedding_type", "relative_key"),
        ("masked", "is_decoder", True),
        ("masked", "pruned_heads", {"0": [1]}),
    ],
)
def test_an_unsupported_option_is_refused_by_name(edited, name, key, value):
    with pytest.raises(ValueError, match="llama" if key == "model_type" else key):
        edited(name, **{key: value})


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (lambda t: t | {"transformer.h.0.adapter.weight": np.ones(2)}, {}, "h.0.adapter.weight, which has no place"),
        (lambda t: {k: x for k, x in t.items() if "ln_f.bias" not in k}, {}, "lacks the tensor ln_f.bias"),
        (lambda t: t | {"lm_head.weight": np.ones((11, 8), np.float32)}, {}, "lm_head.weight .* differs"),
        (lambda t: {k: x.astype(np.int8) for k, x in t.items()}, {}, "holds I8"),
        (lambda t: t, {"vocab_size": 10**12}, "config implies"),
        (lambda t: t, {"n_layer": 1}, "h.1.*no place"),
    ],
)
def test_a_missing_or_unexplained_tensor_is_refused(edited, change, config, message):
    with pytest.raises(ValueError, match=message):
        edited("gpt2", change, **config)


def test_what_is_not_a_checkpoint_is_named(tmp_path):
    folder = shutil.copytree(SAVED / "gpt2", tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"cut short")
    for place, error, message in [
        (folder, ValueError, "is damaged"),
        (tmp_path, FileNotFoundError, r"no config\.json"),
        (str(tmp_path / "absent"), FileNotFoundError, "not a model folder"),
        (FIXTURES / "translator_v1", ValueError, "fastseq's own"),
        (SAVED / "masked", ValueError, "'bert'"),
    ]:
        with pytest.raises(error, match=message):
            GPT.from_pretrained(place)


def test_a_bert_vocabulary_file_makes_a_tokenizer(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "##b", "B"]))
    tokenizer = Tokenizer.from_pretrained(tmp_path)
    assert (tokenizer.start_id, tokenizer.end_id, tokenizer.mask_id) == (2, 3, 4)
    assert tokenizer.encode("ab B") == [5, 7, 6] and 4 not in tokenizer.encode("[MASK]")
    ids, mask, types = tokenizer.encode_padded(["a a a a", "b"], ["b b", ""], max_length=7)
    assert ids.tolist() == [[2, 5, 5, 3, 6, 6, 3], [2, 6, 3, 3, 0, 0, 0]]
    assert mask.sum(axis=1).tolist() == [7, 4] and types.tolist() == [[0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 0, 0, 0]]
    assert tokenizer.encode_padded(["a b a"], max_length=4)[0].tolist() == [[2, 5, 6, 3]]

    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert Tokenizer.from_pretrained(tmp_path).encode("B") == [8]
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    with pytest.raises(ValueError, match="BertJapaneseTokenizer"):
        Tokenizer.from_pretrained(tmp_path)
