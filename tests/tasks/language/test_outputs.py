"""Stop strings, structured output, tool calls, and files of prompts."""

import json
import re
from pathlib import Path

import jsonschema
import pytest

import fastseq
from fastseq.tokenizer.token_bytes import token_bytes
from tests.tasks.language.talker import HELLO, PERSON, TEMPLATE, TOOLS, saying, talker

GREET = '{"name": "greet", "arguments": {"name": "Al", "age": 3}}'


@pytest.fixture
def generator():
    return talker()


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("sat", "the cat "), (["mat", "t s"], "the ca"), (["at on the x", "。"], "the cat sat on the mat"), ("the", "")],
)
def test_a_stop_string_ends_the_text_and_is_never_streamed(generator, stop, expected, compiled):
    text = "the cat sat on the mat。 more"
    assert "".join(generator.stream("a", stop=stop, **saying(generator, text))) == expected
    (completion,) = generator.complete(["a"], stop=stop, logprobs=0, **saying(generator, text))
    assert (completion.text, completion.finish_reason) == (expected, "stop")
    assert len(completion.ids) == len(completion.logprobs) < len(generator.tokenizer.encode(text))


def test_what_only_began_like_a_stop_string_is_given_at_the_end(generator, compiled):
    assert generator.generate("a", stop="cats", **saying(generator, "the cat")) == "the cat"
    (completion,) = generator.complete(["a"], 2, stop="cats", **saying(generator, "the cat sat"))
    assert completion[:2] == ("the cat", "length")


def test_tokens_that_were_guessed_past_a_stop_string_are_dropped(generator, compiled):
    text = "the cat sat on the mat, " * 3
    options = {"stop": " on", "logprobs": 0}
    (guessed,) = generator.complete([text], **options, **saying(generator, text))
    generator.speculate = False
    assert guessed[:3] == generator.complete([text], **options, **saying(generator, text))[0][:3]


def test_a_batch_may_mix_texts_and_chats(generator, compiled):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]}]
    found = generator.generate_batch([HELLO, "the", parts], 8, temperature=0)
    assert found[0] == found[2] == fastseq.Chat(generator).reply("Hello", 8)
    assert found[1] == generator.generate("the", 8, temperature=0)


def test_template_variables_reach_the_template_or_are_refused(generator, compiled):
    (plain,) = generator.complete([HELLO], 1)
    (terse,) = generator.complete([HELLO], 1, template_variables={"enable_thinking": False})
    assert terse.prompt_tokens == plain.prompt_tokens + 1


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (HELLO, {"template_variables": {"think": False}}, "leaves out its 'think'"),
        (HELLO, {"template_variables": {"messages": []}}, "cannot be given"),
        ("a", {"template_variables": {"enable_thinking": False}}, "is for a chat"),
        ("a", {"tools": TOOLS}, "is for a chat"),
        ([{"role": "developer", "content": "a"}, *HELLO], {}, "leaves out a message of the role 'developer'"),
        ([*HELLO, {"role": "assistant", "content": "a"}], {}, "nothing to answer"),
        ([{"role": "user", "content": [{"type": "audio"}]}], {}, "not text"),
        ("a", {"stop": ""}, "empty"),
        ("a", {"regex": "a", "choices": ["a"]}, "only one"),
        ("a", {"regex": "a", "stop": "b"}, "cannot be combined"),
        ("a", {"regex": "(a"}, "cannot be enforced.*unclosed group"),
        ("a", {"choices": []}, "empty"),
        ("a", {"choices": "yes"}, "choices"),
        ("a", {"choices": {"text": ["x"]}}, "list of strings"),
        ("a", {"json_schema": {"enum": [2**53 + 1]}}, "beyond 2"),
        ("a", {"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        (HELLO, {"tools": TOOLS, "tool_choice": {"name": "run"}}, "tool_choice"),
        (HELLO, {"tools": TOOLS, "tool_choice": {"function": "greet"}}, "tool_choice"),
        (HELLO, {"tool_choice": "required"}, "no tools"),
        (HELLO, {"tools": TOOLS, "regex": "a"}, "cannot be combined"),
        (HELLO, {"tools": TOOLS * 2}, "same name"),
    ],
)
def test_what_cannot_be_honoured_is_refused(generator, prompt, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        generator.complete([prompt], **options)


def test_options_that_are_off_change_nothing(generator, compiled):
    assert generator.generate(HELLO, 9, top_k=None) == generator.generate(HELLO, 9)
    tokenless = len(generator.tokenizer)
    (completion,) = generator.complete(["a"], 9, skip_ids=[], logit_bias={tokenless: 100})
    assert tokenless not in completion.ids


def test_results_that_would_be_lost_are_refused(generator):
    for options in {"logprobs": 1}, {"tools": TOOLS}:
        with pytest.raises(TypeError, match="complete"):
            generator.generate(HELLO, **options)


def test_200_of_200_sampled_answers_fit_their_schema(generator, compiled):
    answers = generator.generate_batch([HELLO] * 200, 300, temperature=2, json_schema=PERSON, seed=0)
    for answer in answers:
        jsonschema.validate(json.loads(answer), PERSON)
    assert len(set(answers)) > 150


@pytest.mark.parametrize("pattern", [r"\d{2}/[a-c]{1,3}", r'"猫"|a\.b\n', r"\\\/ ?"])
def test_an_answer_fits_its_regular_expression(generator, pattern, compiled):
    assert all(re.fullmatch(pattern, x) for x in generator.generate_batch(["a"] * 20, temperature=3, regex=pattern))


def test_a_character_may_be_escaped(generator, compiled):
    text = json.dumps(["Málaga 😀"])
    assert generator.generate("a", json_schema={"items": {"type": "string"}}, **saying(generator, text)) == text


def test_every_choice_can_be_the_answer_and_nothing_else(generator, compiled):
    choices = ["a", "ab", '"猫"\n', "\\/"]
    assert set(generator.generate_batch(["a"] * 100, temperature=30, choices=choices)) == set(choices)


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_a_model_that_never_saw_eos_ends_with_its_format(kind, compiled):
    tokenizer = fastseq.Tokenizer.train(["yes or no"], kind)
    generator = fastseq.TextGenerator(fastseq.GPT(len(tokenizer), d_model=8, n_heads=1, n_layers=1), tokenizer)
    generator.model.generation = {"skip_ids": [0, 1]}
    found = generator.complete(["or"] * 30, choices=["yes", " no"])
    assert {completion[:2] for completion in found} == {("yes", "stop"), (" no", "stop")}


def test_token_bytes_join_up_to_the_text(generator):
    text = "the 猫 sat\n<tool_call>\ufffd"
    assert b"".join(token_bytes(generator.tokenizer)[i] for i in generator.tokenizer.encode(text)) == text.encode()


def test_tool_calls_are_taken_out_of_the_text(generator, compiled):
    calls = f'<tool_call>\n{GREET}\n</tool_call>\n<tool_call>\n{{"name": "wait", "arguments": {{}}}}\n</tool_call>'
    (answer,) = generator.complete([HELLO], 200, tools=TOOLS, **saying(generator, f"a <b\n{calls}"))
    assert answer[:2] == ("a <b", "tool_calls")
    assert answer.tool_calls == [("greet", {"name": "Al", "age": 3}), ("wait", {})]
    (one,) = generator.complete([HELLO], 200, tools=TOOLS, parallel_tool_calls=False, **saying(generator, calls))
    assert one.tool_calls == answer.tool_calls[:1]
    (cut,) = generator.complete([HELLO], 10, tools=TOOLS, **saying(generator, calls))
    assert (cut.text, cut.finish_reason, cut.tool_calls) == ("", "length", [])
    (spoken,) = generator.complete([HELLO], tools=TOOLS, **saying(generator, "no <tool "))
    assert (spoken.text, spoken.finish_reason, spoken.tool_calls) == ("no <tool ", "stop", [])


def test_a_template_may_write_a_call_as_bare_json(generator, compiled):
    bare = '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
    generator.tokenizer.chat_template = re.sub("(?s)<tool_call>.*</tool_call>", lambda _: bare, TEMPLATE)
    (answer,) = generator.complete([HELLO], tools=TOOLS, **saying(generator, GREET.replace("arguments", "parameters")))
    assert (answer.text, answer.tool_calls) == ("", [("greet", {"name": "Al", "age": 3})])
    assert generator.complete([HELLO], tools=TOOLS, **saying(generator, "a {"))[0].text == "a {"
    generator.tokenizer.chat_template = TEMPLATE.replace("call.function | tojson", "call.function.name")
    with pytest.raises(ValueError, match="does not write a tool call as a JSON object"):
        generator.complete([HELLO], tools=TOOLS)


def test_a_tool_that_is_not_strict_takes_its_arguments_in_any_order(generator, compiled):
    call = '<tool_call>{"name": "greet", "arguments": {"age": 3, "name": "Al"}}</tool_call>'
    tools = [{"name": "greet", "parameters": PERSON}]
    (answer,) = generator.complete([HELLO], tools=tools, tool_choice={"name": "greet"}, **saying(generator, call * 2))
    assert answer.tool_calls == [("greet", {"age": 3, "name": "Al"})]


def test_a_required_call_fits_its_schema(generator, compiled):
    options = {"tools": TOOLS, "temperature": 2, "parallel_tool_calls": False}
    found = generator.complete([HELLO] * 30, 300, tool_choice="required", **options)
    assert {answer.tool_calls[0].name for answer in found} == {"greet", "wait"}
    for answer in generator.complete([HELLO] * 10, 300, tool_choice={"name": "greet"}, **options):
        jsonschema.validate(answer.tool_calls[0].arguments, PERSON)


@pytest.fixture
def saved(generator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator.save("model")
    return generator


def test_a_file_is_answered_in_order_and_a_bad_example_stops_no_other(saved, command, compiled):
    examples = [{"id": i, "prompt": "the" * (i % 7), "max_tokens": 1 + i % 5} for i in range(150)]
    examples[3] = {"messages": HELLO, "choices": ["猫"]}
    examples[4] = {"prompt": "a " * 2000}
    examples[5] = {"prompt": "a", "regex": "aa", "no_repeat_ngram_size": 1}
    Path("in.jsonl").write_text("\n".join(map(json.dumps, examples)))
    status, output, messages = command("generate model --input in.jsonl --temperature 0 --logprobs 1")
    results = [json.loads(line) for line in output.rstrip("\n").split("\n")]
    assert status == 1 and "2 of the examples were left out" in messages
    assert all(result.items() >= example.items() for result, example in zip(results, examples, strict=True))
    assert (results[3]["generated_text"], results[3]["finish_reason"]) == ("猫", "stop")
    assert bytes(x for token in results[3]["token_logprobs"][:-1] for x in token["bytes"]) == "猫".encode()
    assert "line 5: a prompt has" in results[4]["error"] and "line 6" in results[5]["error"]
    for result in results[6::20]:
        assert result["generated_text"] == saved.generate(result["prompt"], result["max_tokens"], temperature=0)


def test_a_table_may_have_options_and_blank_cells(saved, command, compiled):
    chat = json.dumps(HELLO).replace('"', '""')
    Path("in.csv").write_text(f'Prompt,messages,max_tokens,choices,n\na,,2,,\n,"{chat}",,"[""x""]",\na,,,,2\n')
    short, chosen, several = map(json.loads, command("generate model --input in.csv --regex b{9}")[1].splitlines())
    assert (short["generated_text"], chosen["generated_text"]) == ("bb", "x") and "'n'" in several["error"]


def test_the_examples_before_a_damaged_line_are_answered(saved, command, compiled):
    Path("in.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    status, output, messages = command("generate model --input in.jsonl --choices x")
    assert status == 1 and "line 2" in messages and json.loads(output)["generated_text"] == "x"


def test_the_commands_take_the_options(saved, command, refusal, compiled):
    Path("schema.json").write_text(json.dumps(PERSON))
    jsonschema.validate(json.loads(command("generate model --json-schema schema.json --max-tokens 300")[1]), PERSON)
    assert command("generate model --prompt a --regex b{3} --draft model")[:2] == (0, "abbb\n")
    assert command("chat model --choices yes --variable enable_thinking=false", b"a\nb\n")[:2] == (0, "yes\nyes\n")
    assert "leaves out its 'think'" in refusal("chat model --variable think=false", b"a\n")
    assert "is for --input" in refusal("generate model --logprobs 1")
