"""Tiny checkpoints, against what `transformers` computed from them (tools/record_pretrained.py)."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fastseq
from fastseq import GPT, Bert, Llama
from fastseq.io import checkpoint, shards
from tests.helpers import FIXTURES, assert_close, assert_same_bits

SAVED = FIXTURES / "pretrained"
DECODERS = ["gpt2", "llama", "llama_linear", "qwen2", "qwen3", "mistral", "qwen2_window", "qwen3_window", "gemma3"]
ENCODERS = ["masked", "token", "sequence", "roberta_masked", "xlm_roberta_sequence"]
ENCODERS += ["distilbert_masked", "distilbert_sequence", "mpnet_masked", "mpnet_sequence", "bart_sequence"]
ENCODERS += ["modernbert_masked", "modernbert_sequence", "modernbert_token"]
OTHERS = ["t5", "t5_gated", "xlnet_masked", "xlnet_sequence", "xlnet_token", "bart"]


def recorded(name):
    results = load_file(SAVED / name / "results.safetensors")
    return results | {"labels": np.maximum(results["labels"], -1), "real": results["mask"] == 1}


@pytest.fixture
def edited(tmp_path):
    def load(name, change=None, without=(), **config):
        folder = shutil.copytree(SAVED / name, tmp_path / name, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text()) | config
        (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without}))
        if change is not None:
            save_file(change(load_file(SAVED / name / "model.safetensors")), folder / "model.safetensors")
        return fastseq.from_pretrained(folder)

    return load


def assert_recorded_gradients(model, r):
    model.backward()
    views = {f"gradient of {name}": x for name, x in model.checkpoint_views(model.named_grads()).items()}
    assert set(views) == {name for name in r if name.startswith("gradient")}
    for name, view in views.items():
        assert_close(view, r[name])


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_gives_the_recorded_scores_loss_and_gradients(name, either_backend):
    model, r = fastseq.from_pretrained(SAVED / name), recorded(name)
    assert type(model) is {"gpt2": GPT, "gemma3": fastseq.Gemma3}.get(name, Llama)
    scores = model.predict(r["ids"], r["real"].sum(axis=1))
    assert_close(scores[r["real"]], r["scores"][r["real"]], 3e-6)
    assert not scores[~r["real"]].any()
    assert_close(model.forward(r["ids"][:, :-1], r["labels"][:, 1:], train_flg=False), r["loss"])
    assert_recorded_gradients(model, r)
    assert model.start_decoding(r["ids"]).cache is not None
    fastseq.check_decoding(model, r["ids"])


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_gives_the_recorded_scores_loss_and_gradients(name, either_backend):
    model, r = fastseq.from_pretrained(str(SAVED / name)), recorded(name)
    real = slice(None) if name.endswith("sequence") else r["real"]
    assert name.endswith(model.head) and model.max_len == 7
    assert_close(model.predict(r["ids"], r["mask"], r["types"])[real], r["scores"][real], 3e-6)
    assert_close(model.forward(r["ids"], r["labels"], r["mask"], r["types"], train_flg=False), r["loss"])
    assert_recorded_gradients(model, r)


def test_a_head_that_fastseq_lacks_can_be_left_off(edited, compiled):
    folder, r = SAVED / "distilbert_answers", recorded("distilbert_answers")
    with pytest.raises(ValueError, match=r"DistilBertForQuestionAnswering.*head='none'"):
        fastseq.from_pretrained(folder)
    states = fastseq.from_pretrained(folder, head="none").encode(r["ids"], r["mask"])
    assert_close(states[r["real"]], r["states"][r["real"]], 3e-6)
    assert type(edited("sequence", problem_type="multi_label_classification").loss_layer) is fastseq.BinaryCrossEntropy
    with pytest.raises(ValueError, match="problem_type = 'ranking'"):
        edited("sequence", problem_type="ranking")
    with pytest.raises(ValueError, match="are for encoders"):
        fastseq.from_pretrained(SAVED / "qwen2", n_classes=2)


def test_robertas_positions_pass_over_padding_on_the_left(compiled):
    model = fastseq.from_pretrained(SAVED / "roberta_masked")
    assert_close(model.encode([[1, 1, 5, 6]], [[0, 0, 1, 1]])[:, 2:], model.encode([[5, 6]]))
    with pytest.raises(ValueError, match="past the first 7"):
        model.encode([[5] * 8])


@pytest.mark.parametrize("name", [*DECODERS, *ENCODERS, *OTHERS])
def test_loading_draws_nothing_and_may_read_in_pieces(name, monkeypatch):
    whole = fastseq.from_pretrained(SAVED / name)
    assert np.random.random() == np.random.RandomState(0).random()
    monkeypatch.setattr(shards, "CHUNK_SIZE", 25)
    monkeypatch.setattr(shards, "READ_AT_ONCE", 60)
    assert_same_bits(fastseq.from_pretrained(SAVED / name).params, whole.params)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("gpt2", "transformer.wte.weight", "lm_head.weight"),
        ("qwen2", "model.embed_tokens.weight", "lm_head.weight"),
        ("masked", "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"),
        ("roberta_masked", "lm_head.bias", "lm_head.decoder.bias"),
        ("distilbert_masked", "distilbert.embeddings.word_embeddings.weight", "vocab_projector.weight"),
    ],
)
def test_a_tied_tensor_may_have_either_name_or_both(edited, name, first, second):
    expected = edited(name).params
    assert_same_bits(edited(name, lambda t: t | {second: t[first]}).params, expected)
    assert_same_bits(edited(name, lambda t: {key.replace(first, second): t[key] for key in t}).params, expected)
    with pytest.raises(ValueError, match=f"{second} .* differs"):
        edited(name, lambda t: t | {second: t[first] + 1})


def test_other_spellings_of_a_config_are_honoured(edited):
    old = {"rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 3}}
    assert (
        edited("llama_linear", None, ["rope_parameters"], **old).architecture() == edited("llama_linear").architecture()
    )
    assert edited("gpt2", num_attention_heads=4).stack.blocks[0].attention.n_heads == 4
    assert edited("distilbert_masked", num_attention_heads=4).stack.blocks[0].attention.n_heads == 4
    assert edited("qwen2", sliding_window=2).max_len == 7  # which use_sliding_window leaves off


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("qwen2_window", {}),
        ("modernbert_masked", {"global_attn_every_n_layers": 2, "global_rope_theta": 30, "local_rope_theta": 5}),
        (
            "gemma3",
            {"sliding_window_pattern": 2, "rope_theta": 30, "rope_local_base_freq": 5}
            | {"rope_scaling": {"rope_type": "linear", "factor": 2}},
        ),
    ],
)
def test_the_published_spellings_of_windows_and_their_rope_are_honoured(edited, name, older):
    newer = ["layer_types", *(["rope_parameters"] if older else [])]
    assert edited(name, None, newer, **older).architecture() == edited(name).architecture()


def test_a_mistrals_window_is_4096_unless_it_is_given_or_null(edited):
    assert edited("mistral", None, ["sliding_window"]).stack.blocks[1].attention.window == 4096
    assert edited("mistral", sliding_window=None).stack.blocks[1].attention.window is None


@pytest.mark.parametrize("name", ["mpnet_masked", "modernbert_masked"])
def test_an_encoder_that_measures_distances_takes_padding_only_at_the_ends(name, compiled):
    model = fastseq.from_pretrained(SAVED / name)
    assert_close(model.encode([[1, 5, 6, 7, 8, 1]], [[0, 1, 1, 1, 1, 0]])[:, 1:5], model.encode([[5, 6, 7, 8]]))
    with pytest.raises(ValueError, match="mask has a gap"):
        model.encode([[5, 6, 7]], [[1, 0, 1]])
    with pytest.raises(ValueError, match="past the first 7"):
        model.encode([[5] * 8])


def test_modernberts_new_head_keeps_the_layers_that_the_masked_head_has_too():
    masked = fastseq.from_pretrained(SAVED / "modernbert_masked")
    model = fastseq.from_pretrained(SAVED / "modernbert_masked", n_classes=2)
    assert_same_bits(model.head_layer.params, masked.head_layer.params)


def test_the_generation_config_gives_the_options_of_sampling(edited, tmp_path):
    assert edited("qwen2").generation == {"end_id": [4, 5]}
    rules = {"eos_token_id": [3, 99], "do_sample": True, "top_k": 0, "top_p": 0.5, "repetition_penalty": 1.1}
    (tmp_path / "qwen2" / "generation_config.json").write_text(json.dumps(rules))
    model = fastseq.from_pretrained(tmp_path / "qwen2")
    assert model.generation == {"end_id": [3], "top_p": 0.5, "repetition_penalty": 1.1}
    outputs = fastseq.sample(model, [[1]] * 20, 500, end_id=[4, 5], temperature=50)
    assert {ids[-1] for ids in outputs} == {4, 5} and not {4, 5} & {i for ids in outputs for i in ids[:-1]}


@pytest.mark.parametrize("name", ["qwen3", "roberta_masked", "gpt2"])
def test_a_checkpoint_too_large_for_the_machine_is_refused_before_its_weights_are_looked_for(
    name, tmp_path, monkeypatch
):
    config = json.loads((SAVED / name / "config.json").read_text()) | {"vocab_size": 10**7}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(checkpoint, "usable_memory", lambda: 2e8)
    with pytest.raises(ValueError, match=r"memory of 0\.2 GB: its config implies 0\.[36] GB"):
        fastseq.from_pretrained(tmp_path)


def test_damaged_shards_and_pickles_are_named(tmp_path):
    folder = shutil.copytree(SAVED / "llama", tmp_path / "model")
    next(folder.glob("model-00002*")).unlink()
    with pytest.raises(FileNotFoundError, match="has no model-00002"):
        fastseq.from_pretrained(folder)
    (folder / shards.INDEX).write_text('{"weight_map": {"x": "../model.safetensors"}}')
    with pytest.raises(ValueError, match="must name a file beside it"):
        fastseq.from_pretrained(folder)
    (folder / shards.INDEX).rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"pytorch_model\.bin, are refused.*save_pretrained"):
        fastseq.from_pretrained(folder)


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
        ("gpt2", "model_type", "mixtral"),
        ("gpt2", "is_causal", False),
        ("qwen3", "is_causal", False),
        ("llama", "use_sliding_window", True),
        ("mistral", "layer_types", ["full_attention", "sliding_attention"]),
        ("mistral", "sliding_window", 0),
        ("qwen3_window", "layer_types", ["full_attention", "chunked_attention"]),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "layer_types", ["full_attention"]),
        ("gemma3", "rope_parameters", {"sliding_attention": {"rope_type": "linear", "factor": 2.0}}),
        ("gemma3", "rope_parameters", {"rope_theta": 10.0}),
        ("modernbert_masked", "rope_scaling", {"rope_type": "linear", "factor": 2.0}),
        ("modernbert_masked", "classifier_pooling", "max"),
        ("modernbert_masked", "sliding_window", 3),
        ("qwen2", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen3", "quantization_config", {"bits": 4}),
        ("qwen3", "architectures", ["Qwen3ForSequenceClassification"]),
        ("llama", "sliding_window", 4),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "rope_parameters", {"rope_type": "yarn", "factor": 2.0}),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 2.0}),
        ("roberta_masked", "tie_word_embeddings", False),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "tie_word_embeddings", False),
        ("gpt2", "activation_function", "quick_gelu"),
        ("gpt2", "n_layer", 10**9),
        ("gpt2", "architectures", ["GPT2DoubleHeadsModel"]),
        ("masked", "position_embedding_type", "relative_key"),
        ("mpnet_masked", "relative_attention_num_buckets", 16),
        ("bart", "encoder_layerdrop", 0.1),
        ("bart", "decoder_ffn_dim", 8),
        ("bart", "normalize_before", True),
        ("bart", "architectures", ["BartForCausalLM"]),
        ("bart_sequence", "decoder_start_token_id", 2),
        ("masked", "is_decoder", True),
        ("masked", "pruned_heads", {"0": [1]}),
    ],
)
def test_an_unsupported_option_is_refused_by_name(edited, name, key, value):
    with pytest.raises(ValueError, match="mixtral" if key == "model_type" else key):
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
        (FIXTURES / "translator_v1", ValueError, "is not a GPT"),
        (SAVED / "masked", ValueError, "'bert'"),
    ]:
        with pytest.raises(error, match=message):
            GPT.from_pretrained(place)
