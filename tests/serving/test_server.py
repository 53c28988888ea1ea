"""OpenAI's own client against the server, on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection

import jsonschema
import numpy as np
import openai
import pytest

import fastseq
from fastseq.serving import guard
from fastseq.serving.app import make_server
from fastseq.serving.embedding import EmbeddingService
from fastseq.serving.generation import GenerationService
from tests.helpers import ROOT
from tests.tasks.language.talker import HELLO, PERSON, TOOLS, talker

CHAT = "/v1/chat/completions"


@contextmanager
def serving(service, api_key=None):
    server = make_server(service, api_key)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with client_for(listener.getsockname()[1], api_key) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def client_for(port, api_key=None):
    direct = openai.DefaultHttpxClient(trust_env=False)
    url = f"http://127.0.0.1:{port}/v1"
    return openai.OpenAI(base_url=url, api_key=api_key or "none", max_retries=0, http_client=direct, timeout=60)


def send(client, path, body, headers=None):
    connection = HTTPConnection("127.0.0.1", client.base_url.port)
    connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body), headers or {})
    return connection


def error_for(*request):
    connection = send(*request)
    response = connection.getresponse()
    content = json.loads(response.read())
    connection.close()
    assert set(content["error"]) == {"message", "type", "param", "code"}
    return response.status, content["error"]["message"]


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


@pytest.fixture(scope="module")
def generator():
    np.random.seed(0)
    return talker()


@pytest.fixture(scope="module")
def client(generator):
    with serving(GenerationService(generator._prompter(max_batch=4), "tiny", 64, 1024)) as client:
        yield client


def ask(client, **options):
    return client.chat.completions.create(**{"model": "tiny", "messages": HELLO} | options)


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="has the model 'tiny'"):
        ask(client, model="gpt-4")


def test_a_chat_gets_the_answer_that_python_gives_whole_or_streamed(client, generator, compiled):
    (expected,) = generator.complete([HELLO], 20, logprobs=2)
    options = {"max_completion_tokens": 20, "logprobs": True, "top_logprobs": 2}
    whole = ask(client, **options)
    with client.chat.completions.stream(
        model="tiny", messages=HELLO, stream_options={"include_usage": True}, **options
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for found in whole, streamed:
        (choice,) = found.choices
        assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
        assert choice.finish_reason == expected.finish_reason
        assert (found.usage.prompt_tokens, found.usage.completion_tokens) == (expected.prompt_tokens, len(expected.ids))
        logprobs = [[x.logprob, *(other.logprob for other in x.top_logprobs)] for x in choice.logprobs.content]
        assert np.allclose(logprobs, [[x.logprob, *dict(x.top).values()] for x in expected.logprobs], atol=1e-4)
    for answer in whole.choices[0].message.model_dump(), streamed.choices[0].message:
        assert ask(client, messages=[*HELLO, answer, *HELLO], max_tokens=1).choices


@pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls this endpoint
def test_completions_take_texts_ids_and_several_choices(client, generator, compiled):
    expected = generator.generate_batch(["the", "cat"], 16, temperature=0)
    found = client.completions.create(model="tiny", prompt=["the", "cat"], temperature=0, n=2, logprobs=1)
    assert [choice.text for choice in found.choices] == [text for text in expected for _ in range(2)]
    assert found.usage.prompt_tokens == sum(map(len, generator.tokenizer.encode_batch(["the", "cat"])))
    assert len(found.choices[0].logprobs.tokens) == len(found.choices[0].logprobs.text_offset) == 16
    ids = generator.tokenizer.encode("the")
    chunks = client.completions.create(model="tiny", prompt=ids, temperature=0, stream=True, stop=expected[0][-1])
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0].partition(expected[0][-1])[0]


def test_several_choices_differ_and_a_seed_repeats_them(client, compiled):
    first, again = ([x.message.content for x in ask(client, n=3, seed=-5, max_tokens=20).choices] for _ in range(2))
    assert first == again and len(set(first)) == 3


def test_answers_keep_to_the_response_format(client, compiled):
    wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON, "strict": True}}
    for choice in ask(client, response_format=wanted, n=20, temperature=2).choices:
        jsonschema.validate(json.loads(choice.message.content), PERSON)
    brace = ask(client, response_format={"type": "json_object"}, max_tokens=1)
    assert brace.choices[0].message.content.startswith("{")
    assert ask(client, extra_body={"choices": ["猫"]}).choices[0].message.content == "猫"


def test_a_tool_is_called_and_its_result_is_sent_back(client, compiled):
    options = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "greet"}}}
    options["parallel_tool_calls"] = False
    (whole,) = ask(client, **options).choices
    chunks = list(ask(client, stream=True, **options))
    (call,), (streamed,) = whole.message.tool_calls, chunks[-1].choices[0].delta.tool_calls
    assert whole.finish_reason == chunks[-1].choices[0].finish_reason == "tool_calls" and whole.message.content is None
    assert (streamed.function.name, streamed.function.arguments) == ("greet", call.function.arguments)
    jsonschema.validate(json.loads(call.function.arguments), PERSON)
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    (parsed,) = client.chat.completions.parse(model="tiny", messages=HELLO, **options).choices
    chats = [[*HELLO, choice.message, result] for choice in (whole, parsed)]
    first, second = (ask(client, messages=chat, tools=TOOLS, max_tokens=1).usage.prompt_tokens for chat in chats)
    assert first == second


def test_each_of_many_clients_gets_the_text_that_it_gets_alone(client, generator, compiled):
    chats = [[{"role": "user", "content": "the cat " * (i % 5) * 20 + str(i)}] for i in range(16)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda chat: ask(client, messages=chat, max_tokens=30).choices[0].message.content, chats))
    assert found == [generator.generate(chat, 30) for chat in chats] and len(set(found)) > 8


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (CHAT, b"{", 400, "Invalid JSON"),
        (CHAT, b"[" * 100_000, 400, "Invalid JSON"),
        (CHAT, b'{"model": "tiny", "messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
        (CHAT, b" " * (guard.LARGEST_BODY + 1), 413, "at most 2,097,152 bytes"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, 400, "content"),
        (CHAT, {"messages": HELLO, "modalities": ["audio"]}, 400, "modalities: this server does not support it"),
        (CHAT, {"messages": HELLO, "temperature": -1}, 400, "temperature"),
        (CHAT, {"messages": HELLO, "temperature": "1"}, 400, "temperature"),
        (CHAT, {"messages": HELLO, "max_tokens": 1020}, 400, "the context holds 1,024"),
        (CHAT, {"messages": HELLO, "logit_bias": {"999": 1}}, 400, "logit_bias"),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": {"special": True}}, 400, "cannot be given"),
        (CHAT, {"messages": HELLO, "regex": "aa", "no_repeat_ngram_size": 1}, 400, "no token"),
        ("/v1/completions", {"prompt": [999]}, 400, "prompt"),
        ("/v1/completions", {"prompt": []}, 400, "number of prompts"),
        ("/v1/completions", {"prompt": "a", "echo": True}, 400, "echo"),
        ("/v1/embeddings", {"input": "a"}, 400, "is a language model"),
        ("/v1/images", {}, 404, "/v1/images"),
        ("/v1/models", {}, 405, "Method Not Allowed"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_an_error_in_openais_form(client, path, body, status, cause):
    found = error_for(client, path, body if isinstance(body, bytes) else {"model": "tiny"} | body)
    assert found[0] == status and cause in found[1]


@pytest.mark.parametrize("part", ["fastseq.Cache.step_over", "fastseq.tasks.language.outputs.Output.take"])
def test_a_failure_of_the_server_is_its_own_and_it_goes_on(client, part, monkeypatch, compiled):
    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
        patch.setattr(part, lambda *_: int("a"))
        ask(client)
    assert ask(client, max_tokens=1).choices


def test_an_error_ends_a_stream(client):
    with pytest.raises(openai.APIError, match="no token"):
        list(ask(client, stream=True, extra_body={"regex": "aa", "no_repeat_ngram_size": 1}))


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "http://page.invalid"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "page.invalid"}],
)
def test_a_web_page_cannot_use_it(client, headers):
    assert error_for(client, CHAT, {"model": "tiny", "messages": HELLO}, headers)[0] == 403


def test_a_key_is_needed_once_there_is_one(generator, compiled):
    with serving(GenerationService(generator._prompter(), "tiny", 4, 99), "secret") as client:
        assert ask(client, max_tokens=1, extra_headers={"Host": "server.invalid"}).choices
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="secre").models.list()
        assert error_for(client, CHAT, {})[0] == 401


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_server_says_so_and_a_client_that_leaves_frees_its_place(generator, stream, compiled):
    service = GenerationService(generator._prompter(max_batch=1), "tiny", 2, 10**6)
    endless = {"model": "tiny", "messages": HELLO, "stream": stream, "logit_bias": {"1": -1000}}
    with serving(service) as client:
        connections = [send(client, CHAT, endless) for _ in range(2)]
        wait_until(lambda: service._scheduler.unfinished == 2)
        with pytest.raises(openai.RateLimitError, match="room for 2"):
            ask(client, max_tokens=1)
        for connection in connections:
            connection.close()
        wait_until(lambda: not service._load())
        assert not service._prompter.engine.is_busy and ask(client, max_tokens=1).choices


def test_a_body_that_never_comes_frees_its_place(client, monkeypatch):
    monkeypatch.setattr(guard, "BODY_SECONDS", 0.01)
    assert error_for(client, CHAT, b"{", {"Content-Length": "100"})[0] == 408


def test_an_encoder_gives_embeddings(compiled):
    tokenizer = fastseq.Tokenizer.train(["a cat", "a dog"], "word")
    model = fastseq.Bert(len(tokenizer), d_model=16, n_heads=2, n_layers=1, d_ff=32, max_len=8)
    embedder = fastseq.Embedder(model, tokenizer, normalize=True)
    expected = embedder.embed(["a cat", "dog"])
    with serving(EmbeddingService(embedder, "tiny", 4)) as client:
        for options in {}, {"encoding_format": "float"}:
            found = client.embeddings.create(model="tiny", input=["a cat", "dog"], **options)
            assert np.allclose([x.embedding for x in found.data], expected, atol=1e-6) and found.usage.total_tokens == 7
        (short,) = client.embeddings.create(model="tiny", input="dog", dimensions=4).data
        assert np.allclose(short.embedding, expected[1, :4] / np.linalg.norm(expected[1, :4]), atol=1e-5)
        for bad, cause in ("a " * 7, "more than the 8 tokens"), ([[1, 2]], "valid string"):
            with pytest.raises(openai.BadRequestError, match=cause):
                client.embeddings.create(model="tiny", input=bad)
        with pytest.raises(openai.BadRequestError, match="is a text encoder"):
            ask(client)


def test_the_client_in_the_docs_gets_an_answer(generator, capsys, monkeypatch, compiled):
    (code,) = re.findall(r"```python3\n(.*?)```", (ROOT / "docs/serving.md").read_text("utf-8"), re.DOTALL)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(GenerationService(generator._prompter(), "tuned", 4, 30)) as client:
        exec(code.replace("8000", str(client.base_url.port)), names := {})
        names["client"].close()
    assert capsys.readouterr().out == generator.generate(HELLO, names["answer"].usage.completion_tokens) + "\n"


def test_the_command_serves_on_loopback_until_ctrl_c(generator, tmp_path, refusal, monkeypatch):
    monkeypatch.delenv("FASTSEQ_API_KEY", raising=False)
    generator.save(tmp_path)
    assert "set FASTSEQ_API_KEY" in refusal(f"serve {tmp_path} --host 0.0.0.0")
    line = [sys.executable, "-m", "fastseq", "serve", tmp_path, "--port", "0", "--name", "tiny"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = process.stderr.readline().removeprefix("serving tiny at http://127.0.0.1:").removesuffix("/v1\n")
            with client_for(port) as client:
                assert ask(client, max_tokens=9).choices[0].message.content == generator.generate(HELLO, 9)
            assert "in use" in refusal(f"serve {tmp_path} --port {port}") or os.name == "nt"
        finally:
            process.send_signal(signal.SIGTERM if os.name == "nt" else signal.SIGINT)
        assert process.stderr.read() == ""
