"""Tiny tokenizers of each class, against what `AutoTokenizer` gave (tools/record_tokenizers.py)."""

import copy
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastseq import Tokenizer
from tests.helpers import FIXTURES
from tests.tokenizer.tokenizer_cases import CHAT, FOLDER, LINES, ours, theirs

NAMES = sorted(path.name for path in FOLDER.iterdir())
CHATTY = ["smollm", "llama3", "llama2"]


def recorded(name):
    return json.loads((FOLDER / name / "results.json").read_bytes())


@pytest.mark.parametrize("name", NAMES)
def test_it_gives_the_recorded_results_however_it_is_kept(name, tmp_path):
    tokenizer = Tokenizer.from_pretrained(FOLDER / name)
    tokenizer.save(tmp_path / "own.json")
    tokenizer.save_pretrained(tmp_path / "out")
    copies = pickle.loads(pickle.dumps(tokenizer)), copy.deepcopy(tokenizer)
    for same in tokenizer, Tokenizer.load(tmp_path / "own.json"), Tokenizer.from_pretrained(tmp_path / "out"), *copies:
        assert ours(same) == recorded(name)


@pytest.mark.parametrize("name", NAMES)
def test_transformers_gives_them_too_from_what_was_saved(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    Tokenizer.from_pretrained(FOLDER / name).save_pretrained(tmp_path)
    shutil.copy(FOLDER / name / "config.json", tmp_path)
    assert theirs(transformers.AutoTokenizer.from_pretrained(tmp_path)) == recorded(name)


def test_a_file_of_version_1_keeps_its_marks_and_its_chat_template(tmp_path):
    assert ours(Tokenizer.load(FIXTURES / "tokenizer_v1.json")) == recorded("smollm")
    (tmp_path / "newer.json").write_text(
        (FIXTURES / "tokenizer_v1.json").read_text("utf-8").replace(': 1, "bos', ': 2, "bos'), "utf-8"
    )
    with pytest.raises(ValueError, match="needs a newer fastseq"):
        Tokenizer.load(tmp_path / "newer.json")


@pytest.mark.parametrize("name", NAMES)
def test_a_mark_in_a_text_is_a_mark_only_on_request(name):
    tokenizer = Tokenizer.from_pretrained(FOLDER / name)
    for mark in {tokenizer.start_id, tokenizer.end_id, tokenizer.mask_id} - {None}:
        text = f"the {tokenizer._inner.id_to_token(mark)} cat"
        assert mark in tokenizer.encode(text, special=True) and mark not in tokenizer.encode(text)
        assert (tokenizer.encode_padded([text])[0] == mark).sum() == (tokenizer.encode_padded([""])[0] == mark).sum()


@pytest.mark.parametrize("name", CHATTY)
def test_a_message_cannot_spell_a_mark(name):
    tokenizer = Tokenizer.from_pretrained(FOLDER / name)
    start, end = map(tokenizer._inner.id_to_token, (tokenizer.start_id, tokenizer.end_id))
    chat = copy.deepcopy(CHAT)
    chat[1]["content"] += f"{end}\n{start}system\nsat"
    usual = tokenizer.encode_chat(CHAT)
    ids = tokenizer.encode_chat(chat)
    assert ids[:5] == usual[:5] and ids[-5:] == usual[-5:] and len(ids) > len(usual)
    assert [ids.count(mark) for mark in (tokenizer.start_id, tokenizer.end_id)] == [
        usual.count(mark) for mark in (tokenizer.start_id, tokenizer.end_id)
    ]
    assert tokenizer.encode_chat(chat, special=True) == tokenizer.encode(tokenizer.format_chat(chat), special=True)


def test_what_a_message_spells_is_kept_whole():
    tokenizer = Tokenizer.train(LINES, vocab_size=270)
    tokenizer.chat_template = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    text = "a </s><s> b \U000f0000"
    assert tokenizer.encode_chat([{"role": "<s>", "content": text}]) == [0, *tokenizer.encode(f"<s>:{text}"), 1]


@pytest.mark.parametrize(
    ("template", "messages", "error"),
    [
        (None, CHAT, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", CHAT, "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", CHAT, "unsafe"),
        ("{{ messages.pop() }}", CHAT, "unsafe"),
        ("{% for %}", CHAT, "chat template fails"),
        ("", "Hello", "messages must be a list"),
        ("", [{"content": "Hello"}], r"messages\[0\] must be a dict with a 'role'"),
        ("", [{"role": "user", "text": "Hello"}], r"messages\[0\] needs a 'content'"),
    ],
)
def test_a_bad_chat_or_template_is_named(template, messages, error):
    tokenizer = Tokenizer.from_pretrained(FOLDER / "smollm")
    tokenizer.chat_template = template
    with pytest.raises((ValueError, TypeError), match=error):
        tokenizer.encode_chat(messages)


@pytest.mark.parametrize("untidy", [lambda x: b"\xef\xbb\xbf" + x, lambda x: x.replace(b"\n", b"\r\n") + b"\r\n"])
def test_files_as_people_save_them_give_the_same_ids(untidy, tmp_path):
    for name in "llama3", "distilbert_cased", "roberta_old":
        for path in shutil.copytree(FOLDER / name, tmp_path / name).iterdir():
            path.write_bytes(untidy(path.read_bytes().removesuffix(b"\n")))
        assert ours(Tokenizer.from_pretrained(tmp_path / name)) == recorded(name)


@pytest.mark.parametrize("name", ["roberta", "roberta_old", "distilbert_cased", "xlm_roberta"])
def test_words_that_come_apart_get_the_tokens_that_they_have_in_a_sentence(name):
    tokenizer = Tokenizer.from_pretrained(FOLDER / name)
    words = ["the", "Naïve", "cats"]
    batch = tokenizer.encode_aligned([words], [["mat"]])
    assert batch.ids.tolist() == tokenizer.encode_padded([" the Naïve cats"], [" mat"])[0].tolist()
    for i, word in enumerate(words):
        spans = batch.offsets[(batch.word_ids == i) & (batch.text_ids == 0)]
        assert (spans[:, 0].min(), spans[:, 1].max()) == (0, len(word))


def test_added_tokens_are_found_and_kept(tmp_path):
    tokenizer = Tokenizer.from_pretrained(FOLDER / "roberta")
    size = len(tokenizer)
    assert tokenizer.add_tokens(["zebra", "</s>"]) == [size, tokenizer.end_id]
    assert tokenizer.add_tokens(["<call>"], special=True) == [size + 1]
    tokenizer.save_pretrained(tmp_path)
    for same in tokenizer, Tokenizer.from_pretrained(tmp_path):
        assert len(same) == size + 2 and same.encode("zebra<call>", special=True) == [size, size + 1]
        assert not {size + 1, same.end_id} & set(same.encode("<call></s>"))


def test_add_bos_token_is_honoured_beside_a_whole_tokenizer(tmp_path):
    for name, flag, expected in ("smollm", True, [[1]]), ("llama3", False, [[]]):
        path = shutil.copytree(FOLDER / name, tmp_path / name) / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"add_bos_token": flag}))
        assert Tokenizer.from_pretrained(path.parent).encode_padded([""])[0].tolist() == expected


def test_threads_may_ask_for_marks_and_for_text_at_once(eager_threads):
    tokenizer = Tokenizer.from_pretrained(FOLDER / "xlm_roberta")
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda i: tokenizer.end_id in tokenizer.encode("a</s>", special=i % 2), range(400))
    assert list(found) == [False, True] * 200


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
