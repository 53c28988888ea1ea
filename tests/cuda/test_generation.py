"""The engine, constrained output and the server give on a GPU what they give on the CPU."""

import copy

import numpy as np
import pytest

import fastseq
from fastseq import Engine, to_gpu
from tests.cuda.test_models import MODELS, pair
from tests.helpers import assert_close, lively
from tests.models.catalog import SIZES, V, laid_out_as, pairs, running_text, texts

BEEP = np.pad(np.sin(np.arange(4000, dtype=np.float32)), 2000)


def assert_same_requests(found, expected):
    assert [request.ids for request in found] == [request.ids for request in expected]
    assert_close(*([x.logprob for request in some for x in request.logprobs] for some in (found, expected)), 1e-4)


def finish(engine):
    for _ in engine.run():
        pass


@pytest.mark.parametrize("name", [name for name in laid_out_as(running_text, texts, pairs) if name in MODELS])
def test_requests_join_and_leave(cupy, launched, name):
    def run(model):
        engine = Engine(model, max_batch=2)
        longer, options = ([0], {"source": [2, 3, 4]}) if name in laid_out_as(pairs) else ([1, 2, 3], {})
        options["logprobs"] = 2
        requests = [engine.add([1], 3, seed=0, **options)]
        engine.step()
        requests += [engine.add(longer, 2, seed=1, **options), engine.add([4], 4, temperature=0, **options)]
        finish(engine)
        return requests

    host, device = pair(name)
    assert_same_requests(run(device), run(host))


@pytest.fixture
def llamas(cupy, launched):
    model = lively(fastseq.Llama(V, max_len=4096, n_kv_heads=1, **SIZES))
    return model, to_gpu(copy.deepcopy(model))


def test_prefixes_are_shared_and_kept_while_the_cache_grows(llamas, passes, launched):
    def run(model):
        engine = Engine(model)
        requests = [engine.add([1] * 70 + end, 3, seed=1, logprobs=0) for end in ([2, 3], [4], [4])]
        finish(engine)
        requests.append(engine.add([1] * 70 + [5, 6] * 100, 3, seed=2, logprobs=0))
        finish(engine)
        return requests

    host, device = llamas
    found = run(device)
    assert passes == [72 + 1 + 1, 3, 3, 200, 1, 1] and {"rotate", "attend_to_part"} <= set(launched)
    assert_same_requests(found, run(host))


def test_a_sliding_window_drops_its_old_keys(llamas, monkeypatch):
    monkeypatch.setattr("fastseq.layers.attention.windows.FEWEST_SPARE", 2)

    def run(model):
        model.stack.blocks[0].attention.window = 3
        engine = Engine(model)
        requests = [engine.add([1, 2, 3] * 15 + end, 25, seed=1, logprobs=0) for end in ([2, 3], [4])]
        finish(engine)
        assert engine._runner._prefixes.cache._windows[3].moves > 2
        return requests

    host, device = llamas
    assert_same_requests(run(device), run(host))


@pytest.mark.parametrize("guesser", ["ngrams", "a model on the GPU", "a model on the CPU"])
def test_speculation_gives_the_same_text_in_fewer_steps(llamas, monkeypatch, guesser):
    host, device = llamas
    prompts, options, steps = [[1, 2, 3] * 4, [4]], {"temperature": 0.7, "seed": 3, "top_k": 2}, []
    expected = fastseq.sample(host, prompts, 30, **options)
    draft = {"ngrams": None, "a model on the GPU": device, "a model on the CPU": host}[guesser]
    monkeypatch.setattr(Engine, "step", lambda engine, usual=Engine.step: steps.append(1) or usual(engine))
    assert fastseq.sample(device, prompts, 30, speculate=True, draft=draft, **options) == expected
    assert len(steps) < 30


def test_a_logits_processor_gets_numpy_arrays(llamas):
    def no_repeats(ids, logits):
        assert type(logits) is np.ndarray
        logits[ids[-1]] = -np.inf
        return logits

    expected, found = (fastseq.sample(model, [[1]], 9, seed=1, logits_processors=[no_repeats]) for model in llamas)
    assert found == expected and np.diff(found).all()


@pytest.fixture
def talker(cupy, launched):
    """The module with a tiny chat model, and that model on the CPU and on the GPU."""
    pytest.importorskip("jinja2")
    module = pytest.importorskip("tests.tasks.language.talker")
    host = module.talker()
    return module, host, fastseq.TextGenerator(to_gpu(copy.deepcopy(host.model)), host.tokenizer)


def test_a_chat_goes_on_from_its_cache(talker):
    def run(generator):
        chat = fastseq.Chat(generator)
        return [chat.reply(text, 5) for text in ("Hello", "the cat")]

    _, host, device = talker
    assert run(device) == run(host)


def test_schemas_choices_and_tools(talker):
    pytest.importorskip("llguidance")
    module, host, device = talker
    for options in {"json_schema": module.PERSON}, {"choices": ["cat", "mat"]}, {"regex": "[a-c]{3}"}:
        assert device.generate(module.HELLO, 12, **options) == host.generate(module.HELLO, 12, **options)
    options = {"tools": module.TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False}
    (completion,) = device.complete([module.HELLO], **options)
    assert [call.name for call in completion.tool_calls] == ["wait"]


def tiny_transcriber():
    pytest.importorskip("scipy")
    pytest.importorskip("tokenizers")
    tokenizer = fastseq.Tokenizer.train(["low mid high"], "word")
    names = "endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "nospeech", "notimestamps"
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special=True)
    sizes = {"n_mels": 12, "n_positions": 25, "max_len": 9, "start_id": len(tokenizer) - 7}
    model = lively(fastseq.Whisper(len(tokenizer), **sizes, **SIZES))
    model.generation = {"skip_ids": [tokenizer.start_id, tokenizer.end_id]}  # which decode to no text
    return fastseq.Transcriber(model, tokenizer)


def test_speech_is_transcribed(cupy, launched):
    transcriber = tiny_transcriber()
    expected = transcriber.transcribe(BEEP, rate=16_000)
    to_gpu(transcriber.model)
    found = transcriber.transcribe(BEEP, rate=16_000)
    assert expected.text and (found.text, found.language) == (expected.text, expected.language)


def test_the_server_answers(talker):
    server = pytest.importorskip("tests.serving.test_server")
    module, host, device = talker
    with server.serving(server.GenerationService(device._prompter(max_batch=4), "tiny", 64, 1024)) as client:
        (choice,) = server.ask(client, max_completion_tokens=9, logprobs=True).choices
    (expected,) = host.complete([module.HELLO], 9, logprobs=0)
    assert choice.message.content == expected.text
    assert_close([x.logprob for x in choice.logprobs.content], [x.logprob for x in expected.logprobs], 1e-4)


def test_the_server_embeds(cupy, launched):
    server = pytest.importorskip("tests.serving.test_server")
    tokenizer = fastseq.Tokenizer.train(["a cat and a dog"], "word")
    embedder = fastseq.Embedder(lively(fastseq.Bert(len(tokenizer), head="none", **SIZES)), tokenizer)
    expected = embedder.embed(["a cat", "dog"])
    to_gpu(embedder.model)
    with server.serving(server.EmbeddingService(embedder, "tiny", 4)) as client:
        found = client.embeddings.create(model="tiny", input=["a cat", "dog"])
    assert_close([x.embedding for x in found.data], expected, 1e-4)
