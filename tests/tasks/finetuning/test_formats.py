"""Every format of one example gives the same tokens."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastseq as fs
from fastseq.data.labelled import labels_of
from fastseq.data.preferences import PreferenceMaker
from fastseq.data.records import Record, read_records
from fastseq.data.tags import tag_columns
from tests.tasks.finetuning.conftest import chat, write_rows

SYSTEM = {"role": "system", "content": "It"}
SENTENCES = [
    {"tokens": ["Ada", "#", "Lovelace"], "ner_tags": ["B-PER", "O", "I-PER"]},
    {"tokens": ["#", '"'], "ner_tags": ["O", "O"]},
]


def sharegpt(*texts):
    return [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(texts)]


def answer(text):
    return [{"role": "assistant", "content": text}]


def tokens(row, as_preference=False, template=None):
    generator = fs.TextGenerator.load("decoder")
    generator.tokenizer.chat_template = template or generator.tokenizer.chat_template
    maker = generator._maker(None, None, False)
    ((example,),) = (PreferenceMaker(maker) if as_preference else maker).groups(read_records([row]))
    return [(x.ids.tolist(), x.loss_mask.tolist()) for x in (example, *example.others)]


def test_every_format_of_a_chat_gives_the_same_example():
    texts = "cat", "mat", "on\nthe", "world"
    parts = [[{"type": "text", key: x[:1]}, {"type": "text", key: x[1:]}] for key in ("text", "value") for x in texts]
    for row in (
        {"conversations": [{"from": "system", "value": "It"}, *sharegpt(*texts)]},
        {"Conversations": sharegpt(*texts), "system": "It", "tools": "[]"},
        {"instruction": "on", "input": "the", "output": "world", "system": "It", "history": [["cat", "mat"]]},
        {
            "instruction": "on\nthe",
            "context": "",
            "response": "world",
            "system": "It",
            "history": '[["cat", "mat"]]',
        },
        {"messages": [SYSTEM, *chat(*parts[:4])]},
        {"messages": [SYSTEM, *(x | {"loss_weight": float(i % 2)} for i, x in enumerate(chat(*parts[4:])))]},
    ):
        assert tokens(row) == tokens({"messages": [SYSTEM, *chat(*texts)]})


def test_sharegpts_tool_calls_become_openais():
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}{{ m.content }}{{ m.tool_calls or '' }}{% endfor %}"
    )
    call = {"name": "cat", "arguments": {"on": 1}}
    turns = [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "It"}]
    messages = [
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        SYSTEM | {"role": "tool"},
    ]
    theirs = {"conversations": [*sharegpt("on"), *turns], "tools": '[{"name": "cat"}]'}
    ours = {"messages": [*chat("on"), *messages], "tools": [{"type": "function", "function": {"name": "cat"}}]}
    assert tokens(theirs, template=template) == tokens(ours, template=template)


def test_every_format_of_a_preference_gives_the_same_example():
    expected = [tokens({"messages": [SYSTEM, *chat("cat", text)]})[0] for text in ("mat", "world")]
    whole = [[SYSTEM, *chat("cat", text)] for text in ("mat", "world")]
    texts = {"chosen": "mat", "rejected": "world", "system": "It"}
    for row in (
        {"prompt": [SYSTEM, *chat("cat")], "chosen": answer("mat"), "rejected": answer("world")},
        {"prompt": "cat", "chosen": whole[0], "rejected": whole[1]},
        {"chosen_messages": whole[0], "rejected_messages": whole[1]},
        {"conversations": sharegpt("cat"), **texts, "chosen": {"from": "gpt", "value": "mat"}},
        {"instruction": "cat", "input": "", **texts},
        {"question": "cat", **texts},
        {
            "input": {"messages": whole[0][:2]},
            "preferred_output": answer("mat"),
            "non_preferred_output": answer("world"),
        },
    ):
        assert tokens(row, True) == expected
    expected = [tokens({"prompt": "the cat", "completion": text})[0] for text in (" on", " of")]
    assert tokens({"prompt": "the cat", "chosen": " on", "rejected": " of"}, True) == expected
    assert tokens({"chosen": "the cat on", "rejected": "the cat of"}, True) == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": chat([{"type": "image_url", "image_url": "a"}], "e")}, "has an image, but this model"),
        ({"messages": chat("a", "e"), "videos": ["a.mp4"]}, "'videos'"),
        ({"conversations": [*sharegpt("a"), {"from": "function_call", "value": "e"}]}, "must be JSON"),
        ({"conversations": [{"from": "narrator", "value": "e"}]}, "not 'narrator'"),
        ({"instruction": "a", "output": "e", "history": ["c"]}, "list of pairs"),
    ],
)
def test_a_chat_that_cannot_be_converted_is_refused(row, cause):
    with pytest.raises(ValueError, match=cause):
        tokens(row)


def test_task_settles_a_file_of_chats_that_also_has_texts(command):
    write_rows("rows.jsonl", [{"instruction": "cat", "output": "mat", "text": "the world"}] * 3)
    line = "finetune decoder --train rows.jsonl --max-steps 1"
    assert "the task is text" in (messages := command(f"{line} --out a")[2]) and "give --task chat" in messages
    assert "[[mat<|im_end|>]]" in command(f"{line} --task chat --out b")[2]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conll", 'Ada\tB-PER\n#\tO\nLovelace\tI-PER\n\t\n#\tO\n"\tO'),
        ("a.txt", '-DOCSTART- -X- O\n\nAda NNP B-PER\n# X O\nLovelace  NNP I-PER\n\n\n# X O\n" X O\n\n'),
        ("a.tsv", '\ufeffToken\tTag\r\n# id = 1\r\nAda\tB-PER\r\n#\tO\r\nLovelace\tI-PER \r\n\r\n#\tO\r\n"\tO\r\n'),
        ("a.csv", "tokens,ner_tags\n" + "['Ada' '#' 'Lovelace'],['B-PER' 'O' 'I-PER']\n\"['#', '\"\"']\",['O' 'O']"),
    ],
)
def test_tagged_words_are_read_as_people_save_them(name, text):
    Path(name).write_bytes(text.encode())
    found = [tag_columns(record, None, None).read(record, None) for record in read_records(name)]
    assert found == [tuple(row.values()) for row in SENTENCES]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("Ada B-PER\nof London O", "line 2: it has 3 columns"), ("1 a O\n2 b O\n3 c O", "holds numbers")],
)
def test_a_conll_file_with_other_columns_is_refused(text, cause):
    Path("a.conll").write_text(text)
    with pytest.raises(ValueError, match=cause):
        list(read_records("a.conll"))


@pytest.mark.parametrize("value", [["a", "b c"], '["a", "b c"]', "['a' 'b c']", "a, b c", "a|b c"])
def test_several_labels_are_read_in_any_spelling(value):
    assert labels_of(Record("", {"labels": value}), "labels") == ["a", "b c"]


def test_parquet_keeps_the_names_of_classes_and_adds_no_keys():
    rows = [{"tags": [1, 0], "label": 1, "call": {"a": 1}}, {"tags": [], "label": -1, "call": {"b": 2}}]
    classes = {"_type": "ClassLabel", "names": ["O", "B-PER"]}
    features = {"tags": {"_type": "List", "feature": classes}, "label": classes}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), "a.PARQUET")
    named = [rows[0] | {"tags": ["B-PER", "O"], "label": "B-PER"}, rows[1] | {"label": None}]
    assert [record.fields for record in read_records("a.PARQUET")] == named
    Path("b.parquet").write_bytes(Path("a.PARQUET").read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"b\.parquet cannot be read as Parquet"):
        read_records("b.parquet")
