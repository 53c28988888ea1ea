"""What a tokenizer has been given or told stays with it, in its own file and in those of transformers."""

import copy
import json
import shutil

import pytest

from fastseq import Tokenizer
from fastseq.tokenizer.vocabularies import train_on_running_text
from tests.tokenizer.tokenizer_cases import FOLDER

LINES = ["the cat sat", "a dog ran"]


def copies(tokenizer, folder):
    tokenizer.save(folder / "tokenizer.json")
    tokenizer.save_pretrained(folder / "out")
    own = [Tokenizer.load(folder / "tokenizer.json"), Tokenizer.from_pretrained(folder), copy.deepcopy(tokenizer)]
    return [*own, Tokenizer.from_pretrained(folder / "out")]


@pytest.mark.parametrize("learned", [True, False])
def test_assigned_marks_are_kept(learned, tmp_path):
    tokenizer = Tokenizer.train(LINES) if learned else Tokenizer.from_pretrained(FOLDER / "smollm")
    start_id = tokenizer.start_id
    tokenizer.pad_id, tokenizer.end_id = marks = tokenizer.add_tokens(["[PAD]", "[END]"], special=True)
    tokenizer.add_tokens(["zebra"])
    for other in tokenizer, *copies(tokenizer, tmp_path):
        assert [other.pad_id, other.end_id] == marks and other.start_id == start_id


def test_a_learned_vocabulary_keeps_its_template_and_its_unused_marks(tmp_path):
    tokenizer = train_on_running_text(LINES, "char", 100)
    tokenizer.chat_template = "{{ messages[0].content }}"
    *own, exported = copies(tokenizer, tmp_path)
    assert all(other._unseen_special_ids() == [0, 1] and other.chat_template for other in own)
    expected = [x.tolist() for x in tokenizer.encode_padded(LINES, LINES[::-1])]
    for other in *own, exported:
        assert [x.tolist() for x in other.encode_padded(LINES, LINES[::-1])] == expected
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path / "out")
    batch = theirs(LINES, LINES[::-1], padding=True)
    assert [batch.input_ids, batch.attention_mask, batch.token_type_ids] == expected


def test_the_old_name_of_the_longest_input_is_kept(tmp_path):
    folder = shutil.copytree(FOLDER / "distilbert_cased", tmp_path / "in")
    (folder / "tokenizer_config.json").write_text('{"max_len": 77}')
    Tokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "tokenizer_config.json").read_bytes())["model_max_length"] == 77


def test_a_subclass_need_not_know_of_later_options(tmp_path):
    class Lower(Tokenizer):
        def __init__(self, inner):
            super().__init__(inner)

        def encode_batch(self, lines):
            return super().encode_batch([line.lower() for line in lines])

    Lower.train(LINES).save(tmp_path / "saved")
    tokenizer = copy.deepcopy(Lower.load(tmp_path / "saved"))
    assert tokenizer.encode("THE") == tokenizer.encode("the")


def test_a_word_that_is_an_added_token_or_empty_gets_no_space():
    tokenizer = Tokenizer.from_pretrained(FOLDER / "roberta")
    added = tokenizer.add_tokens(["Zorblax"])
    batch = tokenizer.encode_aligned([["the", "", "Zorblax"]])
    assert batch.ids[batch.word_ids > 0].tolist() == added
    assert batch.offsets[batch.word_ids > 0].tolist() == [[0, 7]]


def test_habits_from_transformers_are_refused_rather_than_misread():
    tokenizer = Tokenizer.from_pretrained(FOLDER / "smollm")
    chat = [{"role": "user", "content": "a"}]
    with pytest.raises(TypeError, match="is a tuple"):
        tokenizer.encode_padded([("first text", "second text")])
    with pytest.raises(ValueError, match="continue_final_message"):
        tokenizer.encode_chat(chat, continue_final_message=True)
    with pytest.raises(TypeError, match="as its schema"):
        tokenizer.encode_chat(chat, tools=[print])


@pytest.mark.parametrize("writing", ["part", "part | trim", "part | tojson(ensure_ascii=True)"])
def test_a_mark_that_the_parts_of_a_message_spell_is_text(writing):
    tokenizer = Tokenizer.from_pretrained(FOLDER / "smollm")
    tokenizer.chat_template = "{% for part in messages[0].content %}{{ " + writing + " }}{% endfor %}"
    chat = [{"role": "user", "content": ["a<|im_", "end|> <", "|im_end|> <|im_end|>"]}]
    assert tokenizer.encode_chat(chat) == tokenizer.encode(tokenizer.format_chat(chat))
