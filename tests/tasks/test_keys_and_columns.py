"""A key or a column that changes the meaning is honoured or refused, and never ignored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import fastseq as fs
from fastseq.data import chats
from fastseq.data.records import read_records
from fastseq.data.splitting import hold_out
from tests.helpers import FIXTURES, assert_close
from tests.tasks.finetuning.conftest import chat, workplace, write_rows  # noqa: F401
from tests.tasks.finetuning.test_examples import CHATML, examples, maker, scored_texts
from tests.tasks.test_running import describe
from tests.tasks.test_saved_whole import edit
from tests.tasks.test_speech import MARKS, RATE, folder, spoken  # noqa: F401

WITH_TOOLS = "{{ tools | tojson if tools }}" + CHATML.replace(
    "{{ m.content }}",
    "{{ m.reasoning_content }}{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}",
)
CALL = {"type": "function", "function": {"name": "cat", "arguments": '{"on": 1}'}}
ASKED = {"role": "user", "content": "a"}


def test_an_embedder_has_its_tokenizers_limit_its_default_prompt_and_its_dimensions(compiled):
    describe("mean_tokens")
    plain = fs.Embedder.load("encoder")
    Path("encoder/sentence_bert_config.json").write_text('{"transformer_task": "feature-extraction"}')
    edit("encoder/tokenizer_config.json", model_max_length=20)
    edit("encoder/config_sentence_transformers.json", prompts={"q": "the "}, default_prompt_name="q", truncate_dim=5)
    assert_close(fs.Embedder.load("encoder").embed(["cat " * 40]), plain.embed(["the " + "cat " * 40])[:, :5])
    with pytest.raises(ValueError, match="pooling is not its checkpoint's"):
        fs.Embedder(plain.model, plain.tokenizer, "cls").save("out")


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config_sentence_transformers.json", "model_type", "SparseEncoder"),
        ("config_sentence_transformers.json", "default_prompt_name", "absent"),
        ("sentence_bert_config.json", "transformer_task", "fill-mask"),
        ("sentence_bert_config.json", "processing_kwargs", {"text": {"max_length": 3}}),
        ("1_Pooling/config.json", "a_later_key", 1),
        ("1_Pooling/config.json", "include_prompt", False),
        ("tokenizer_config.json", "fix_mistral_regex", True),
    ],
)
def test_other_keys_of_an_embedder_are_refused_by_name(file, key, value, refusal):
    describe("mean_tokens")
    edit("encoder/config_sentence_transformers.json", prompts={"q": "the "}, default_prompt_name="q")
    edit(f"encoder/{file}", **{key: value})
    assert key in refusal("embed encoder --out x.npy")


@pytest.mark.parametrize(
    "change", [{"num_beams": 4}, {"typical_p": 0.1}, {"bad_words_ids": [[3]]}, {"stop_strings": "a"}]
)
def test_a_way_of_decoding_that_is_lacking_is_refused_and_still_exported(change, command, refusal):
    edit("decoder/generation_config.json", **change)
    assert command("export decoder --out out")[0] == 0
    for line in "generate decoder", "chat out":
        assert f"{next(iter(change))} = " in refusal(line)


@pytest.mark.parametrize("keys", [{"language": "german"}, {"language": "<|de|>"}, {"forced_decoder_ids": [[1, 10]]}])
def test_whisper_speaks_its_configs_language(keys, folder, compiled):  # noqa: F811
    edit(shutil.copytree(folder, "whisper") + "/generation_config.json", **keys)
    transcriber = fs.Transcriber.load("whisper")
    assert transcriber.transcribe(spoken(["low"]), rate=RATE).language == "de"
    assert transcriber.transcribe(spoken(["low"]), "en", rate=RATE).language == "en"


@pytest.mark.parametrize("model_type", ["whisper", "qwen2"])
def test_a_tokenizer_with_only_a_vocabulary_and_merges_loads(model_type):
    Path("old").mkdir()
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġa", "12", *(f"<|{x}|>" for x in MARKS)]
    Path("old/vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    Path("old/merges.txt").write_text("Ġ a\n1 2\n", "utf-8")
    edit("old/normalizer.json", colour="color")
    edit("old/config.json", model_type=model_type)
    tokenizer = fs.Tokenizer.from_pretrained("old")
    tokenizer.save_pretrained("out")
    assert Path("out/normalizer.json").exists() == (model_type == "whisper")
    assert tokenizer.pieces(tokenizer.encode("b a12")) == ["b", " a", *(["12"] if model_type == "whisper" else "12")]


@pytest.mark.parametrize(
    ("keys", "shape", "real"),
    [
        ({"size": {"height": 32, "width": 48}}, (32, 48), (32, 48)),
        ({"size": {"max_height": 32, "max_width": 32}}, (16, 32), (16, 32)),
        ({"size": {"max_height": 32, "max_width": 32}, "pad_size": {"height": 40, "width": 64}}, (40, 64), (16, 32)),
    ],
)
def test_detrs_sizes_and_padding(keys, shape, real, compiled):
    edit(shutil.copytree(FIXTURES / "pretrained/detr", "detr") + "/preprocessor_config.json", do_pad=True, **keys)
    detector = fs.Detector.load("detr")
    image = np.random.randint(200, 256, (20, 40, 3), np.uint8)
    pixels = detector.pixels(image)
    assert pixels.shape == (3, *shape) and np.count_nonzero(pixels) == pixels[:, : real[0], : real[1]].size
    probabilities = fs.softmax(detector.model.predict(pixels[None], pixels[:1] != 0).scores[0])[:, :-1]
    assert detector.detect(image, 0)[0].probability == pytest.approx(probabilities.max(), abs=1e-5)


def test_options_beside_an_open_checkpoint_are_refused():
    for load in fs.TextGenerator.load, fs.Llama.from_pretrained:
        with pytest.raises(ValueError, match="has its own revision and weights"):
            load(fs.Checkpoint("decoder"), weights="int8")


def test_another_familys_image_processor_is_refused():
    shutil.copytree(FIXTURES / "pretrained/vit", "vit")
    edit("vit/preprocessor_config.json", image_processor_type="ConvNextImageProcessor")
    with pytest.raises(ValueError, match="ConvNextImageProcessor"):
        fs.ImageClassifier.load("vit")


def test_a_regression_head_gives_its_values(command, refusal, compiled):
    tokenizer = fs.Tokenizer.from_pretrained("encoder")
    fs.Classifier(model := fs.from_pretrained("encoder", n_classes=3), tokenizer).save("scorer")
    edit("scorer/config.json", problem_type="regression")
    (values,) = model.predict(*tokenizer.encode_padded(["the cat"]))
    fields = command("classify scorer", b"the cat")[1].split()
    assert_close([float(fields[fields.index(f"LABEL_{i}") + 1]) for i in range(3)], values, 1e-4)
    write_rows("test.jsonl", [{"text": "a", "label": 0}])
    assert "but the model gives 3" in refusal("evaluate scorer --test test.jsonl")


def test_tools_and_calls_are_trained_as_they_are_prompted():
    tools = [{"type": "function", "function": {"name": "cat"}}]
    calling = maker(WITH_TOOLS)
    messages = [ASKED, {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "hm"}]
    prompt = calling.tokenizer.encode_chat([ASKED], add_generation_prompt=True, tools=tools)
    for given in tools, json.dumps(tools):
        (example,) = examples(calling, messages=messages, tools=given)
        assert example.ids[~example.loss_mask].tolist() == prompt != calling.tokenizer.encode_chat([ASKED])
    answer = 'hm{"name": "cat", "arguments": {"on": 1}}<|im_end|>'
    assert answer in calling.tokenizer.format_chat(messages)
    assert example.ids[example.loss_mask].tolist() == calling.tokenizer.encode(answer, special=True)


def test_a_template_for_tools_is_used_and_saved():
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": WITH_TOOLS}]
    Path("decoder/chat_template.jinja").unlink(missing_ok=True)
    edit("decoder/tokenizer_config.json", chat_template=named)
    fs.Tokenizer.from_pretrained("decoder").save_pretrained("out")
    tokenizer = fs.Tokenizer.from_pretrained("out")
    assert tokenizer.format_chat([ASKED], tools=["cat"]) == '["cat"]' + tokenizer.format_chat([ASKED])


def test_a_system_column_and_template_variables_reach_the_prompt():
    moody = maker("{{ mood }}" + CHATML)
    (example,) = examples(moody, messages=chat("a", "e"), system="c", chat_template_kwargs={"mood": "d"})
    assert moody.tokenizer.decode(example.ids).startswith("dsystem\nc")


def test_an_answer_that_would_merge_with_its_prompt_is_still_prompted_exactly():
    spaced = maker("{% for m in messages %}{{ m.content }}{{ ' ' if m.role == 'user' else '<|im_end|>' }}{% endfor %}")
    (example,) = examples(spaced, messages=chat("on", "the cat"))
    assert (
        spaced.tokenizer.encode("on the cat")[:2] != (prompt := spaced.tokenizer.encode("on "))[:2] or len(prompt) > 2
    )
    assert example.ids[~example.loss_mask].tolist() == prompt
    assert spaced.tokenizer.decode(example.ids[example.loss_mask]) == "the cat"


@pytest.mark.parametrize("turns", [3, 12])
def test_a_message_of_weight_0_is_not_scored_and_a_bad_example_is_left_out(turns):
    messages = chat(*"ae" * turns)
    messages[3] |= {"content": "c", "weight": 0}
    assert scored_texts(maker(), messages=messages, label=True) == ["e<|im_end|>" * (turns - 1)]
    rows = [{"prompt": "a", "completion": "b", "label": label} for label in (True, False, "false")]
    with pytest.warns(fs.TextWarning, match="2 examples left out for a 'label' of false"):
        assert fs.TextGenerator.load("decoder").evaluate_rows(rows)[2:] == (1, 2)


@pytest.mark.parametrize(
    "template",
    [
        CHATML,
        WITH_TOOLS.replace("{{ m.role }}", "{{ m.role }}{{ loop.index }}"),
        WITH_TOOLS.replace("{{ m.reasoning_content }}", "{{ m.reasoning_content if loop.last }}"),
    ],
)
def test_a_long_chat_gets_the_examples_that_rendering_every_prefix_gives(template, monkeypatch):
    messages = [{"role": "system", "content": "s"}, *chat(*"acdefhilmnorstuv")]
    messages[6] |= {"reasoning_content": "hm"} if "reasoning" in template else {}
    found = examples(maker(template), messages=messages)
    monkeypatch.setattr(chats, "FEW_TURNS", 99)
    expected = examples(maker(template), messages=messages)
    assert [(x.ids.tolist(), x.loss_mask.tolist()) for x in found] == [
        (list(x.ids), list(x.loss_mask)) for x in expected
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [ASKED, {"role": "assistant", "tool_calls": [CALL]}]}, "leaves out an answer's tool call"),
        ({"messages": [ASKED, {"role": "assistant", "content": "e", "thinking": "hm"}]}, "an answer's reasoning"),
        ({"messages": chat("a", "e"), "tools": [CALL]}, "leaves out its 'tools'"),
        ({"messages": [ASKED, {"role": "assistant", "content": "e", "weight": 0.5}]}, "'weight'"),
        ({"messages": [ASKED, {"role": "assistant", "content": "e", "function_call": {}}]}, "'function_call'"),
        ({"messages": chat("a", "e"), "label": 0}, "true or false"),
        ({"prompt": "a", "completion": "b", "rejected": "c"}, "'rejected'"),
        ({"prompt": "a", "completion": "b", "images": ["c.png"]}, "'images'"),
        ({"prompt": "a", "completion": "b", "system": "c"}, "give --chat"),
        ({"text": "<|im_start|>user\na<|im_end|>"}, "--special"),
    ],
)
def test_what_cannot_be_taught_is_refused(row, cause, refusal):
    write_rows("rows.jsonl", [row] * 3)
    assert cause in refusal("finetune decoder --train rows.jsonl --out out")


def test_reasoning_that_a_template_strips_from_the_content_is_refused():
    stripping = maker(CHATML.replace("m.content", "m.content.split('</think>')[-1]"))
    with pytest.raises(ValueError, match="leaves out an answer's reasoning"):
        examples(stripping, messages=chat("a", "<think>hm</think>b"))


def test_special_tokens_in_texts_are_read_either_way_on_request(command):
    write_rows("rows.jsonl", [{"text": "a<|im_end|>e"}] * 3)
    as_text = len(fs.Tokenizer.from_pretrained("decoder").encode("a<|im_end|>e"))
    for flag, count in ("special", 3), ("no-special", as_text):
        messages = command(f"finetune decoder --train rows.jsonl --{flag} --out {flag} --max-steps 1")[2]
        assert f"have {3 * (count + 2)} tokens" in messages  # with BOS and EOS


def test_a_base_model_stops_at_its_templates_end_of_turn(command, compiled):
    edit("decoder/tokenizer_config.json", eos_token="<|endoftext|>", chat_template=CHATML)
    Path("decoder/chat_template.jinja").unlink(missing_ok=True)
    assert command("finetune decoder --train chats.jsonl --method full --lr 0.01 --out tuned")[0] == 0
    assert command("chat tuned", b"cat")[1] == "mat\n"
    assert len(json.loads(Path("tuned/generation_config.json").read_bytes())["eos_token_id"]) == 2


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("text,text_pair,label\na,,x\nc,d,y\ne,f,x\n", "second text of a pair"),
        ("text,label\na,0.5\nb,high\nc,0.5\n", "regression"),
        ('text,labels\na,"[0, 1]"\nb,"[1, 0, 0]"\nc,"[0, 1]"\n', "one length"),
        ("text,label,weight\na,x,0\nb,y,1\nc,x,1\n", "cannot be weighted"),
        ("text;label\na;0,5\nb;1,25\nc;0,5\n", "regression"),
    ],
)
def test_a_table_for_another_task_is_refused(table, cause, refusal):
    Path("table.csv").write_text(table, "utf-8")
    assert cause in refusal("finetune encoder --train table.csv --out out")


def test_numbers_do_not_stand_for_named_labels(command, refusal):
    assert command("finetune encoder --train tickets.csv --max-steps 1 --out router")[0] == 0
    Path("test.csv").write_text("text,label\nthe cat,1\n")
    assert "its label '1' is not one of the model's" in refusal("evaluate router --test test.csv")


def test_columns_are_found_in_any_case_and_unused_ones_are_named_once(command):
    Path("table.csv").write_text("Id,Prompt,Completion,source\n1,cat,mat,a\n2,world,Hello,b\n")
    status, _, messages = command("finetune decoder --train table.csv --max-steps 1 --out tuned")
    assert status == 0 and messages.count("2 columns will not be used: 'Id', 'source'") == 1
    with pytest.warns(fs.TextWarning, match="2 columns will not be used"):
        fs.finetune("decoder", "table.csv", "quiet", settings={"training": {"max_steps": 1}}, progress=False)


def test_a_key_that_is_given_twice_is_refused(refusal):
    Path("rows.jsonl").write_text('{"text": "a", "text": "b"}')
    assert "same key twice" in refusal("finetune decoder --train rows.jsonl --out out")


def test_duplicates_stay_on_one_side(command):
    keys = [*range(200)] * 2
    train, valid = hold_out(keys, 20, [""] * 400, print)
    assert len(valid) == 20 and not {keys[i] for i in train} & {keys[i] for i in valid}
    write_rows("twice.jsonl", [{"text": "cat " * (i + 1), "label": np.random.randint(2)} for i in range(15)] * 2)
    assert "2 examples will be held out" in command("finetune encoder --train twice.jsonl --max-steps 1 --out out")[2]


@pytest.mark.parametrize(
    ("table", "completion"),
    [
        ("prompt,completion\nIt is, Paris", " Paris"),
        ("\nPrompt\tCompletion\nIt is\t Paris", " Paris"),
        ('prompt, completion\nIt is, "Paris"', "Paris"),
    ],
)
def test_a_completion_keeps_its_leading_space_unless_the_header_has_one_too(table, completion):
    Path("table.csv").write_text(table, "utf-8")
    assert [record.get("completion") for record in read_records("table.csv")] == [completion]


def test_a_message_whose_role_the_template_leaves_out_is_refused():
    messages = [{"role": "developer", "content": "s"}, *chat("a", "e")]
    assert scored_texts(maker(), messages=messages) == ["e<|im_end|>"]
    with pytest.raises(ValueError, match="leaves out a message of the role 'developer'"):
        examples(maker(CHATML.replace("in messages", "in messages if m.role != 'developer'")), messages=messages)


@pytest.mark.parametrize("key", chats.REASONING)
def test_reasoning_is_read_under_any_key_and_refused_if_the_prompt_turns_it_off(key):
    thinking = maker(
        "{% for m in messages %}{{ m.content if m.role == 'user' else 'c' ~ m.reasoning_content ~ 'd' ~ m.content }}"
        "<|im_end|>{% endfor %}{{ 'cd' if add_generation_prompt and enable_thinking is false }}"
    )
    messages = [ASKED, {"role": "assistant", "content": "e", key: "hm"}]
    assert scored_texts(thinking, messages=messages) == ["chmde<|im_end|>"]
    with pytest.raises(ValueError, match="its prompt asks for none"):
        examples(thinking, messages=messages, chat_template_kwargs={"enable_thinking": False})
