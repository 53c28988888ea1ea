"""From files as people have them to what the model is scored on."""

import json
from pathlib import Path

import numpy as np
import pytest

import fastseq
from fastseq import TextGenerator, Tokenizer
from fastseq.data.batches import ExampleBatches
from fastseq.data.completions import CompletionMaker
from fastseq.data.labelled import choose_columns, label_of
from fastseq.data.records import Record, read_records
from fastseq.data.splitting import hold_out
from tests.helpers import assert_close
from tests.tasks.finetuning.conftest import chat, write_rows
from tests.tokenizer.tokenizer_cases import FOLDER

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def maker(template=CHATML, name="smollm", as_chat=False, max_length=10_000):
    tokenizer = Tokenizer.from_pretrained(FOLDER / name)
    tokenizer.chat_template = template
    return CompletionMaker(tokenizer, max_length, None, [], as_chat)


def examples(maker, **fields):
    (group,) = maker.groups([Record("here", fields)])
    return group


def scored_texts(maker, **fields):
    return [maker.tokenizer._decode_with_special(x.ids[x.loss_mask]) for x in examples(maker, **fields)]


def test_only_answers_and_their_end_marks_are_scored():
    assert scored_texts(maker(), messages=chat("a", "e", "c", "d", "e")) == ["e<|im_end|>d<|im_end|>"]
    assert scored_texts(maker(), prompt="the c", completion="at", other=1) == ["at<|im_end|>"]
    assert scored_texts(maker(), text="the cat") == ["the cat<|im_end|>"]
    assert scored_texts(maker(), prompt=chat("a", "e", "c"), completion=chat("c", "d")[1:]) == ["d<|im_end|>"]


def test_a_prompt_is_joined_as_it_is_unless_a_chat_is_asked_for():
    row = {"prompt": "the c", "completion": "at"}
    for name, lead in ("smollm", []), ("llama3", [1]):
        plain = maker(name=name)
        (example,) = examples(plain, **row)
        assert example.ids[~example.loss_mask].tolist() == lead + plain.tokenizer.encode("the c")
    (example,) = examples(maker(as_chat=True), **row)
    assert example.ids.tolist() == maker().tokenizer.encode_chat(chat("the c", "at"))[:-1]


def test_a_template_that_rewrites_earlier_turns_or_has_no_end_mark_gives_a_row_for_each_answer():
    thinking = CHATML.replace("{{ m.content }}", "{{ 'hm ' if loop.last and m.role != 'user' }}{{ m.content }}")
    assert scored_texts(maker(thinking), messages=chat(*"aecd")) == ["hm e<|im_end|>", "hm d<|im_end|>"]
    bare = "{% for m in messages %}{{ m.content }},{% endfor %}"
    assert scored_texts(maker(bare), messages=chat(*"aecd")) == ["e<|im_end|>", "d<|im_end|>"]


def test_a_mark_in_an_answer_is_text():
    (example,) = examples(maker(), messages=chat("a", "e<|im_end|>c"))
    assert (example.ids[example.loss_mask] == maker().tokenizer.end_id).sum() == 1


def test_rows_of_a_batch_never_see_one_another(compiled):
    model = fastseq.from_pretrained("decoder")
    some = [examples(maker(), prompt=x, completion=x)[0] for x in ("a", "the cat sat", "on")]
    alone = [maker().batch([example]) for example in some]
    whole = maker().batch(some)
    assert_close(model.forward(*whole.inputs) * whole.tokens, sum(model.forward(*x.inputs) * x.tokens for x in alone))


def test_a_long_text_is_cut_and_a_long_answer_is_left_out_and_both_are_counted():
    rows = [{"text": "the cat " * 20}, {"prompt": "a " * 30, "completion": "b"}, {"text": "a"}]
    with pytest.warns(fastseq.TextWarning) as notices:
        groups = maker(max_length=16).groups(read_records(rows))
        score = TextGenerator.load("decoder").evaluate_rows(rows, max_length=16)
    assert [i for x in groups[0] for i in x.ids[x.loss_mask]] == examples(maker(), **rows[0])[0].ids[1:].tolist()
    split, left_out = (str(notice.message) for notice in notices[:2])
    assert len(groups) == 2 and "1 text split" in split and "1 example left out" in left_out and "rows[1]" in left_out
    assert (score.rows, score.left_out) == (2, 1)


TABLE = [("a, b", "x"), ('say "c"\nnow', "y")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", 'text,label\n"a, b",x\n"say ""c""\nnow",y\n'),
        ("t.csv", '\ufeffid,Label,Text,\r\n\r\n1,x,"a, b",\r\n,,,\r\n2, y ,"say ""c""\r\nnow",'),
        ("t.csv", 'text;team\na, b;x\ntext;team\n"say ""c""\nnow";y\n'),
        ("t.tsv", 'body\tcategory\na, b\tx\n"say ""c""\nnow"\ty\n'),
        ("t.jsonl", "\ufeff" + "\r\n\r\n".join(json.dumps({"text": a, "label": b, "id": 1}) for a, b in TABLE)),
        ("t.json", json.dumps([{"text": a, "label": b} for a, b in TABLE], indent=1)),
    ],
)
def test_a_table_as_people_save_it(name, content):
    Path(name).write_bytes(content.encode())
    records = list(read_records(name))
    columns = choose_columns(records[0], None, None)
    assert [(columns.text_of(record), label_of(record, columns.label)) for record in records] == TABLE


def test_a_quotation_mark_in_a_plain_tsv_file_is_text():
    Path("t.tsv").write_text('text\tlabel\n"a\tx\n"b" c\ty\n')
    assert [row.fields["text"] for row in read_records("t.tsv")] == ['"a', '"b" c']


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"text": "a"', "not JSON"),
        ("3", "must be an object"),
        ('{"input": "a"}', "but has 'input'"),
        ('{"prompt": "a"}', "no 'completion'"),
        ('{"prompt": "", "completion": "a"}', "'prompt' is empty"),
        ('{"prompt": "a", "completion": 3}', "must be a string"),
        ('{"prompt": "a", "completion": " "}', "is empty"),
        ('{"text": "\\ud83d"}', "surrogate"),
        (json.dumps({"messages": chat("a")}), "no answer"),
        (json.dumps({"messages": [{"role": "narrator", "content": "a"}]}), "not 'narrator'"),
        (json.dumps({"messages": chat("a", None)}), "message 2"),
    ],
)
def test_a_bad_row_is_named_before_anything_is_written(row, cause, refusal):
    Path("bad.jsonl").write_text(Path("chats.jsonl").read_text("utf-8") + "\n" + row, "utf-8")
    message = refusal("finetune decoder --train bad.jsonl --out out")
    assert "bad.jsonl, line 22" in message and cause in message and not Path("out").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('text,label\n"a\nb",x\nc,d,y\n', "line 4: it has 3 fields"),
        ('text,label\na,x\n"b,y\n', "line 3"),
        ("text,label\na,x\nb,\n", "line 3: its 'label' is empty"),
        ("a,x\nb,y\n", "--text-column"),
        ("id,label\n1,x\n2,y\n3,x\n", "--text-column"),
        ("text,label\na,x\nb,x\n", "needs at least two"),
        ("text,label\n", "no examples"),
    ],
)
def test_so_is_one_of_a_table(content, cause, refusal):
    Path("bad.csv").write_text(content, "utf-8")
    assert cause in refusal("finetune encoder --train bad.csv --out out")


def test_a_chat_needs_a_template(refusal):
    Path("decoder/tokenizer_config.json").write_text("{}")
    assert "no chat template" in refusal("finetune decoder --train chats.jsonl --out out")
    assert "no chat template" in refusal("chat decoder")
    write_rows("empty.jsonl", [])
    assert "no examples" in refusal("finetune decoder --train empty.jsonl --out out")


def test_rows_are_held_out_from_all_over_and_each_label_keeps_one():
    kinds = [i // 100 for i in range(1000)] + list(range(10, 200))
    train, valid = hold_out(range(len(kinds)), 60, kinds, print)
    assert sorted(train + valid) == list(range(len(kinds))) and len(valid) == 60
    assert {kinds[i] for i in valid} == set(range(10)) and {kinds[i] for i in train} == set(kinds)


def test_batches_hold_each_row_once_within_their_limits():
    lengths = np.random.randint(1, 60, 200)
    batches = ExampleBatches(range(200), lengths, list, 4, 50, seed=0)
    assert sorted(row for batch in batches(0) for row in batch) == list(range(200))
    assert all(len(rows) == 1 or (len(rows) <= 4 and lengths[rows].sum() <= 50) for rows in batches(0))
    assert list(batches(0)) == list(batches(0)) != list(batches(1))


def test_two_stray_quotation_marks_join_no_rows_of_a_tsv_file():
    Path("t.tsv").write_text('text\tlabel\n"a\tx\nb\ty\n5"\tz\n')
    assert [row.fields["label"] for row in read_records("t.tsv")] == ["x", "y", "z"]


def test_a_template_that_moves_the_system_text_has_only_its_answer_scored():
    template = (
        "{% for m in messages[1:] %}{{ messages[0].content if loop.last and m.role == 'user' }}"
        "{{ m.content }},{% endfor %}"
    )
    moving = maker(template)
    messages = [{"role": "system", "content": "Hello"}, *chat("the cat sat on the mat", "e")]
    (example,) = examples(moving, messages=messages)
    assert moving.tokenizer._decode_with_special(example.ids[~example.loss_mask]) == "Hellothe cat sat on the mat,"
