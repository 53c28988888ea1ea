"""BART against what `transformers` computed and generated (tools/record_pretrained.py), and its summaries."""

import json

import numpy as np
import pytest

import fastseq
from fastseq.data.records import read_records
from fastseq.io.generation_config import search_options
from tests.helpers import assert_close, assert_same_bits, lively
from tests.models.test_pretrained import SAVED, assert_recorded_gradients, edited, recorded  # noqa: F401 (a fixture)

SEARCHES = json.loads((SAVED / "bart" / "searches.json").read_bytes())
TEXTS = ["The cat sat. A dog ran.", "a dog sat"]
SUMMARIES = {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 2}
SUMMARIES |= {"min_length": 5, "max_length": 9, "forced_bos_token_id": 0, "forced_eos_token_id": 1, "eos_token_id": 1}


def test_bart_gives_the_recorded_logits_loss_and_gradients(either_backend):
    model, r = fastseq.from_pretrained(SAVED / "bart"), recorded("bart")
    scored = r["labels"] >= 0
    assert_close(model.predict(r["ids"], r["targets"][:, :-1])[scored], r["scores"][scored], 1e-5)
    assert_close(model.forward(r["ids"], r["targets"], train_flg=False), r["loss"])
    assert_recorded_gradients(model, r)


def test_the_classifier_reads_the_last_eos(compiled):
    model = fastseq.from_pretrained(SAVED / "bart_sequence")
    assert type(model) is fastseq.BartClassifier
    assert_close(model.predict([[0, 0, 4, 3]], [[0, 0, 1, 1]]), model.predict([[4, 3]]))
    with pytest.raises(ValueError, match="must end with the id 3"):
        model.predict([[4, 3, 5]])
    with pytest.raises(ValueError, match="is a BartClassifier"):
        fastseq.Bart.from_pretrained(SAVED / "bart_sequence")


@pytest.mark.parametrize("name", ["bart", "bart_sequence"])
def test_asking_for_classes_gives_a_classifier_with_a_new_head(name, compiled):
    model = fastseq.from_pretrained(SAVED / name, n_classes=5)
    saved = fastseq.from_pretrained(SAVED / name)
    assert_same_bits(model.body.decoder.params, getattr(saved, "body", saved).decoder.params)
    assert model.predict([[4, 3]]).shape == (1, 5) and model.predict([[4, 3]]).all()
    with pytest.raises(ValueError, match="head must be one of 'sequence'"):
        fastseq.from_pretrained(SAVED / name, head="token", n_classes=2)


def test_the_embedding_may_have_any_of_its_names_and_the_bias_may_be_absent(edited):  # noqa: F811
    names = ["model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight", "lm_head.weight"]

    def older(tensors):
        del tensors["final_logits_bias"]
        return dict.fromkeys(names, tensors.pop("model.shared.weight")) | tensors

    model = edited("bart", older)
    assert_same_bits([model.table.W], [edited("bart").table.W])
    assert not model.table.params[1].any()
    with pytest.raises(ValueError, match=r"decoder\.embed_tokens.* differs"):
        edited("bart", lambda t: t | {x: t["model.shared.weight"] + ("decoder" in x) for x in names})


@pytest.mark.parametrize("search", SEARCHES, ids=lambda search: str(search["config"]))
def test_the_searches_find_what_transformers_found(search, compiled):
    model, config = fastseq.from_pretrained(SAVED / "bart"), search["config"]
    options = search_options(config, "the test") | {"no_repeat_ngram_size": config.get("no_repeat_ngram_size", 0)}
    task = model, search["sources"], 3, 3, options.pop("max_length", config["max_length"] - 1)
    if config["num_beams"] == 1:
        assert fastseq.greedy_search(*task, **options) == search["outputs"]
        return
    found = fastseq.beam_search(
        *task, beam_size=config["num_beams"], length_penalty=config["length_penalty"], **options
    )
    assert [best.ids for (best,) in found] == search["outputs"]
    assert [best.score for (best,) in found] == pytest.approx(search["scores"], abs=1e-5)


@pytest.fixture
def summariser(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = fastseq.Tokenizer.train(TEXTS, "word")
    sizes = {"d_model": 16, "n_heads": 2, "n_layers": 1, "d_ff": 24, "max_len": 14}
    model = lively(fastseq.Bart(len(tokenizer), start_id=1, end_id=1, pad_id=-1, **sizes))
    fastseq.Translator(model, tokenizer).save("model")
    (tmp_path / "model" / "generation_config.json").write_text(json.dumps(SUMMARIES))
    return fastseq.Translator.load("model")


def test_a_summary_is_of_the_whole_line_and_follows_the_checkpoints_rules(summariser, command, recwarn, compiled):
    tokenizer = summariser.tokenizer
    rules = {"min_length": 5, "no_repeat_ngram_size": 2, "first_id": 0, "last_id": 1}
    search = {"beam_size": 3, "length_penalty": 2, "ending": "early"}
    expected = []
    for text in TEXTS:
        ((best,),) = fastseq.beam_search(
            summariser.model, [[0, *tokenizer.encode(text), 1]], 1, 1, 8, **search, **rules
        )
        expected.append(tokenizer.decode(best.ids))
    assert all(expected) and summariser.translate(TEXTS) == expected
    assert command("translate model", "\n".join(TEXTS).encode())[:2] == (0, "\n".join(expected) + "\n")
    assert command("export model --out again")[0] == 0
    assert fastseq.Translator.load("again").translate(TEXTS) == expected


def test_a_bart_may_write_any_special_token(summariser):
    assert summariser._skipped_ids() == []


@pytest.mark.parametrize("setting", [{"eos_token_id": [1, 4]}, {"renormalize_logits": True}])
def test_a_setting_that_the_search_cannot_follow_is_refused(summariser, setting, tmp_path, refusal):
    (tmp_path / "model" / "generation_config.json").write_text(json.dumps(SUMMARIES | setting))
    assert next(iter(setting)) in refusal("translate model", b"dog")


def test_what_does_not_fit_is_reported(summariser, refusal, compiled):
    summariser.model.table.params[1][1] = -99  # so that EOS comes only when it is forced
    with pytest.warns(fastseq.TextWarning) as notices:
        summariser.translate([" ".join(["dog"] * 13)])
    assert {str(notice.message) for notice in notices} == {
        "1 text read in parts of up to 12 tokens, whose outputs are joined",
        "2 translations stopped at the limit on its length",
    }
    assert "`translate` honours it" in refusal("generate model --prompt dog")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_fine_tuning_teaches_targets_that_begin_with_bos(summariser, method, recwarn, compiled):
    rows = [{"prompt": "a dog", "completion": "The cat sat"}, {"prompt": "A cat", "completion": "dog"}]
    settings = {"training": {"max_steps": 3}, "data": {"max_length": 14}}
    tuned = fastseq.finetune("model", rows, "tuned", valid=rows, method=method, settings=settings, progress=False)
    assert fastseq.Translator.load("tuned").translate(TEXTS) == tuned.translate(TEXTS)
    maker = tuned._maker(None, None)
    (xs, ts), count = maker.batch([group[0] for group in maker.groups(read_records(rows))])
    encode = tuned.tokenizer.encode
    assert xs[0].tolist() == [0, *encode("a dog"), 1] and count == 8
    assert ts.tolist() == [[1, 0, *encode("The cat sat"), 1], [1, 0, *encode("dog"), 1, -1, -1]]
    assert not np.array_equal(tuned.model.predict(xs, ts), summariser.model.predict(xs, ts))
