"""Speculative decoding, and `fastseq serve` beside llama.cpp, which needs `llama-server` on the PATH."""

import json
import shutil
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from http.client import HTTPConnection
from itertools import count

import pytest

import fastseq
from benchmarks.checkpoints.cases import SMOLLM
from benchmarks.checkpoints.inputs import TinyInputs
from benchmarks.timing import record, require_package, timed_by_worker
from fastseq.backends.cpu.precision import unless_chosen
from fastseq.cli import main

NEW_TOKENS = 64
TOPICS = "the sea", "a robot", "cooking", "the French Revolution", "volcanoes", "chess", "bees", "sleep"
LETTER = (
    "Dear Mr. Smith, thank you for you're letter of 3 May. We have recieved the parcel, but two of the six glasses was "
    "broken. Please send us two new glasses, or refund the money to our account before the end of the month."
)
FUNCTION = """def mean(values):
    total = 0
    for value in values:
        total = total + value
    if len(values) == 0:
        raise ValueError("no values were given")
    return total / len(values)
"""
QUESTIONS = {
    "edit or quote a text": [
        f"Fix the spelling and grammar in this text:\n\n{LETTER}",
        f"Rewrite this text, replacing Smith with Jones:\n\n{LETTER}",
        f"Repeat this text exactly:\n\n{LETTER}",
        f"Rename the variable total to result in this code:\n\n{FUNCTION}",
        f"Add a docstring to this function:\n\n{FUNCTION}",
    ],
    "ask for a new text": [f"Tell me about {topic}." for topic in TOPICS[:5]],
}


@pytest.fixture(scope="module")
def model(pytestconfig, tmp_path_factory):
    return TinyInputs(SMOLLM, tmp_path_factory.mktemp("model")).model if pytestconfig.getoption("tiny") else SMOLLM


@pytest.fixture(scope="module")
def gguf_file(model, tmp_path_factory):
    """llama.cpp converts our export itself, since bfloat16 is its fastest 16-bit format on recent processors."""
    folder = tmp_path_factory.mktemp("gguf")

    @cache
    def converted(weights):
        import llama_cpp

        whole, path = folder / "float32.gguf", folder / f"{weights}.gguf"
        assert whole.exists() or main(["export", model, "--out", str(whole), "--weights", "float32"]) == 0
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0 if weights == "int8" else llama_cpp.LLAMA_FTYPE_MOSTLY_BF16
        assert llama_cpp.llama_model_quantize(bytes(whole), bytes(path), options) == 0
        return path

    return converted


@pytest.fixture
def serve(model, gguf_file, pytestconfig):
    @contextmanager
    def serving(library, weights):
        if library == "fastseq":
            command = [sys.executable, "-m", "fastseq", "serve", model, "--name", "m", "--weights", weights]
            command += ["--no-speculate"]
        else:
            if pytestconfig.getoption("tiny") or not shutil.which("llama-server"):
                pytest.skip("it needs the real model, and llama-server on the PATH")
            require_package("llama_cpp")
            command = ["llama-server", "--model", gguf_file(weights), "--parallel", "8", "--ctx-size", "32768"]
            command += ["--threads", str(fastseq.get_num_threads()), "--log-disable"]
            command += ["--flash-attn", "on" if library.endswith("flash") else "off"]
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        with subprocess.Popen([*command, "--port", str(port)], stderr=subprocess.DEVNULL) as process:
            try:
                while not is_ready(port):
                    assert process.poll() is None, "the server did not start"
                    time.sleep(0.1)
                yield port
            finally:
                process.terminate()

    return serving


def is_ready(port):
    try:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/v1/models")
            return connection.getresponse().status == 200
    except ConnectionError:
        return False


def streamed_answer(port, messages, max_tokens, end_id):
    """Returns the greedy text, which may not end early, and the seconds until its first piece."""
    body = {"model": "m", "messages": messages, "max_tokens": max_tokens, "temperature": 0, "stream": True}
    body |= {"logit_bias": {"0": -100, str(end_id): -100}, "stream_options": {"include_usage": True}}
    pieces, arrivals = [], []
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        started = time.perf_counter()
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert response.status == 200, response.read()
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                if piece := event["choices"] and event["choices"][0]["delta"].get("content"):
                    pieces.append(piece)
                    arrivals.append(time.perf_counter() - started)
    assert event["usage"]["completion_tokens"] == max_tokens
    return "".join(pieces), arrivals[0]


def user(text):
    return {"role": "user", "content": text}


LIBRARIES = pytest.mark.parametrize("library", ["fastseq", "llama.cpp", "llama.cpp-flash"])
WEIGHTS = pytest.mark.parametrize("weights", ["bfloat16", "int8"])


@timed_by_worker
@LIBRARIES
@pytest.mark.parametrize("clients", [1, 8])
@WEIGHTS
def test_server(benchmark, library, clients, weights, serve, model):
    """Each client asks two new questions, one after the other."""
    end_id, numbers = fastseq.Tokenizer.from_pretrained(model).end_id, count()

    def ask_twice(topic):
        for _ in range(2):
            question = user(f"{next(numbers)}. Tell me about {topic}, in simple words.")
            assert streamed_answer(port, [question], NEW_TOKENS, end_id)[0]

    def seconds_for_1000_tokens():
        started = time.perf_counter()
        list(pool.map(ask_twice, TOPICS[:clients]))
        return (time.perf_counter() - started) * 1000 / (2 * clients * NEW_TOKENS)

    with serve(library, weights) as port, ThreadPoolExecutor(clients) as pool:
        seconds_for_1000_tokens()
        who = "one client" if clients == 1 else f"{clients} clients"
        record(benchmark, seconds_for_1000_tokens, f"1,000 tokens for {who}, {weights}", rounds=3)
    benchmark.extra_info["checked"] = True


@timed_by_worker
@LIBRARIES
@pytest.mark.parametrize("turn", ["first", "second"])
def test_first_token(benchmark, library, turn, serve, model):
    tokenizer, numbers = fastseq.Tokenizer.from_pretrained(model), count()
    document = tokenizer.decode(tokenizer.encode(f"{LETTER}\n" * 100)[: 2000 if model == SMOLLM else 20])

    def seconds_to_first_token():
        messages = [user(f"{next(numbers)}. Summarise this:\n{document}")]
        answer, seconds = streamed_answer(port, messages, 8, tokenizer.end_id)
        if turn == "second":
            messages += [{"role": "assistant", "content": answer}, user("Who is the letter to?")]
            _, seconds = streamed_answer(port, messages, 2, tokenizer.end_id)
        return seconds

    with serve(library, "bfloat16") as port:
        record(benchmark, seconds_to_first_token, f"The first token of a {turn} turn about 2,000 tokens", rounds=3)
    benchmark.extra_info["checked"] = True


@timed_by_worker
@pytest.mark.parametrize("kind", QUESTIONS)
@WEIGHTS
def test_speculation(benchmark, kind, weights, model):
    """Each question is answered with and without it in turn, since the difference may be less than the noise."""
    generator = fastseq.TextGenerator.load(model, weights=weights)
    speed_ups = []

    def answer(question, speculate):
        generator.speculate = speculate
        started = time.perf_counter()
        (completion,) = generator.complete([[user(question)]], 100)
        return completion.ids, time.perf_counter() - started

    def seconds_with_speculation():
        pairs = [(answer(question, False), answer(question, True)) for question in QUESTIONS[kind]]
        assert sum(plain[0] != guessed[0] for plain, guessed in pairs) <= 1  # a near-tie may be decided differently
        seconds = sum(guessed[1] for _, guessed in pairs)
        speed_ups.append(sum(plain[1] for plain, _ in pairs) / seconds)
        return seconds

    with unless_chosen("bf16"):
        record(benchmark, seconds_with_speculation, f"Five questions that {kind}, {weights}", rounds=5)
    benchmark.extra_info["speed_up"] = statistics.median(speed_ups)
    benchmark.extra_info["checked"] = True
