"""No text is lost or garbled in silence, cost follows the job, and a message names the real cause."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import fastseq as fs
from fastseq.tasks.translation.sentences import split_sentences
from fastseq.tokenizer.text_stream import TextStream
from fastseq.tokenizer.vocabularies import train_on_sentences
from tests.helpers import FIXTURES, assert_close, from_hub, slow
from tests.tasks.finetuning.conftest import chat, workplace  # noqa: F401
from tests.tasks.finetuning.test_examples import examples, maker
from tests.tasks.test_saved_whole import edit
from tests.tasks.translation.test_translator import SOURCES, TARGETS


@pytest.fixture
def classifier():
    classifier = fs.Classifier(fs.from_pretrained("encoder", n_classes=3), fs.Tokenizer.from_pretrained("encoder"))
    classifier.save("router")
    return classifier


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_family_of_transformers_ends_its_beam_search_as_there(compiled):
    np.random.seed(0)
    model = fs.T5(5, d_model=8, n_heads=2, head_width=4, n_layers=1, d_ff=8, init_std=0.3, tied=False)
    sources = np.random.randint(1, 5, (20, 4))
    found = {end: fs.beam_search(model, sources, 0, 2, 60, ending=end) for end in (None, "transformers", "exact")}
    assert found[None] == found["transformers"] != found["exact"]


@slow
def test_t5_small_translates_by_default_and_keeps_a_whole_paragraph():
    translator = fs.Translator.load(from_hub("google-t5/t5-small"), prefix="translate English to German:")
    ids = [*translator.tokenizer.encode("translate English to German: The house is small."), 1]
    ((best,),) = fs.beam_search(translator.model, [ids], 0, 1, 200)
    assert translator.tokenizer.decode(best.ids) == "Das Haus ist klein."
    sentences = [f"The {x} is standing in front of the old house today." for x in ("man", "dog", "boy", "cat")] * 2
    assert translator.translate([" ".join(sentences)]) == [" ".join(translator.translate(sentences))]


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. J. Smith paid 3.50 in the U.S. today.", '"Why?" she asked.', "Am 3. Mai kam er!", "2 left."],
        ["猫だ。", "「犬だ。」と言った。", "そうか"],
    ],
)
def test_a_line_is_split_between_its_sentences(sentences):
    assert split_sentences(" ".join(sentences)) == sentences


def test_a_translator_takes_a_line_sentence_by_sentence_unless_it_learned_from_paragraphs(compiled):
    translator = fs.Translator.load(FIXTURES / "translator_v1")
    sentences = [f"{source}. " for source in map(str.capitalize, SOURCES)]
    assert len(TARGETS) > 1 and translator.translate(["".join(sentences)]) == [
        " ".join(translator.translate(sentences))
    ]
    settings = {"training": {"max_steps": 1}}
    fs.train_translation([["A cat. A dog."] * 3] * 2, None, "run", preset="tiny", settings=settings, progress=False)
    assert fs.Translator.load("run").by_sentence is False


def test_a_prompt_past_the_context_is_refused_or_cut_on_request(command, refusal, compiled):
    model = fs.GPT(9, d_model=8, n_heads=2, n_layers=1, d_ff=8, max_len=64, init_std=1)
    prompt = np.random.randint(9, size=70)
    for search in lambda: fs.sample(model, [prompt], 3), lambda: fs.greedy_search(model, [prompt[1:]], 0, 1, 3):
        with pytest.raises(ValueError, match="70 tokens, but the model reads 64"):
            search()
    assert fs.sample(model, [prompt], 3, seed=0, truncate=True) == fs.sample(model, [prompt[6:]], 3, seed=0)
    assert "--truncate" in refusal(f"generate decoder --prompt {'d' * 300}")
    assert command(f"generate decoder --prompt {'d' * 300} --truncate --max-tokens 1")[0] == 0


def test_long_lines_are_counted_once_by_the_commands_and_in_python(classifier, command):
    lines = ["cat " * 300, "cat", "the " * 300]
    Path("test.csv").write_text("text,label\n" + "".join(f"{line},0\n" for line in lines), "utf-8")
    for line in "embed router --out x.npy", "classify router", "evaluate router --test test.csv":
        assert command(line, "\n".join(lines).encode())[2].count("2 texts truncated to 256 tokens") == 1
    for use in classifier.classify, fs.Embedder.load("router").embed:
        with pytest.warns(fs.TextWarning, match="2 texts truncated to 256 tokens"):
            use(lines)
        with pytest.warns(fs.TextWarning, match="1 text with characters or words that the model's vocabulary lacks"):
            use(["cat", "สวัสดี"])


def test_a_cut_answer_and_forgotten_turns_are_reported(command, compiled):
    assert "1 output stopped at the limit of 2 tokens" in command("generate decoder --max-tokens 2 --seed 0")[2]
    conversation = fs.Chat(fs.TextGenerator.load("decoder"))
    conversation.messages = chat(*["the cat sat"] * 40)
    with pytest.warns(fs.TextWarning) as notices:
        conversation.reply("a", 2)
    forgotten, cut = (str(notice.message) for notice in notices)
    assert f"{conversation.forgotten} earlier messages left out" in forgotten and "limit of 2 tokens" in cut


def test_examples_that_are_left_out_are_reported_without_progress():
    rows = [{"prompt": "a " * length, "completion": "b"} for length in (1, 2, 300)]
    with pytest.warns(fs.TextWarning, match=r"1 example left out .* the first is train\[2\]"):
        fs.finetune("decoder", rows, "out", settings={"training": {"max_steps": 1}}, progress=False)


def test_an_answer_that_the_vocabulary_cannot_spell_is_refused():
    tokenizer = fs.Tokenizer.train(["a b"], "word")
    fs.Translator(fs.T5(len(tokenizer), d_model=8, n_layers=1), tokenizer).save("t5")
    with pytest.raises(ValueError, match=r"train\[1\]: the vocabulary cannot spell its answer"):
        fs.finetune("t5", [{"prompt": "a", "completion": x} for x in ("b", "{a")], "out")
    with pytest.raises(ValueError, match="would teach 'a b"):
        fs.finetune("t5", [{"prompt": "a", "completion": "a\nb"}], "out")
    rows = [{"prompt": "a", "completion": x} for x in ["{a", *"b" * 60]]
    with pytest.warns(fs.TextWarning, match="1 example left out for an answer that the vocabulary cannot spell"):
        fs.finetune("t5", rows, "out", settings={"training": {"max_steps": 1}})


@pytest.mark.parametrize("kind", ["word", "wordpiece"])
def test_any_whitespace_separates_words(kind):
    tokenizer = fs.Tokenizer.train(["we speak", "all hear"], kind)
    assert tokenizer.decode(tokenizer.encode("we speak\nall \t hear\r\n")) == "we speak all hear"


def test_only_a_stray_byte_vanishes_from_a_stream():
    tokenizer = train_on_sentences(["a"], "bpe", 300)
    cat, dog = (tokenizer.encode(x)[-3:] for x in "猫犬")
    for ids in [*cat, cat[1], *dog], [cat[0], *cat, *dog, dog[0]], [cat[2], *cat, cat[0], cat[1], *dog]:
        stream = TextStream(tokenizer, tokenizer.encode("a"))
        assert "".join(map(stream.add, ids)) == "猫犬"


def test_a_named_file_is_streamed(command):
    fs.Classifier(fs.from_pretrained("encoder", n_classes=300), fs.Tokenizer.from_pretrained("encoder")).save("router")
    for line in "classify router {}", "embed router {} --out x.npy", "evaluate router --test {}":
        peaks = []
        for count in 2500, 7500:
            Path("lines.csv").write_text("text,label\n" + "a,1\n" * count)
            peaks.append(peak_bytes(lambda: command(line.format("lines.csv"))))  # noqa: B023
        assert peaks[1] < 1.3 * peaks[0]


@pytest.mark.parametrize("filler", ["the cat ", " " * 400 + "cat"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_only_the_part_of_a_long_line_that_is_read_is_tokenized(filler, side, monkeypatch, compiled):
    edit("encoder/tokenizer_config.json", truncation_side=side)
    embedder = fs.Embedder.load("encoder")
    line = f"It {filler * 2000} world"
    expected = embedder.model.encode(*embedder.tokenizer.encode_padded([line], max_length=256)).mean(axis=1)
    sizes = []
    texts = fs.Tokenizer._texts
    monkeypatch.setattr(fs.Tokenizer, "_texts", lambda *x, **more: sizes.extend(map(len, x[1])) or texts(*x, **more))
    assert_close(embedder.embed([line]), expected)
    assert max(sizes) < len(line) / 3


def test_the_work_on_a_chat_is_linear_in_its_turns(monkeypatch):
    rendered = []
    render = fs.Tokenizer.format_chat
    monkeypatch.setattr(
        fs.Tokenizer, "format_chat", lambda *x, **more: rendered.append(len(more["messages"])) or render(*x, **more)
    )
    totals = []
    for turns in 30, 300:
        rendered.clear()
        examples(maker(), messages=chat(*"ae" * turns))
        totals.append(sum(rendered))
    assert totals[1] < 11 * totals[0]


def test_saving_takes_little_memory_beside_the_model():
    model = fs.Llama(100, d_model=128, n_heads=2, n_layers=8, d_ff=256, init_std=0)
    size = sum(param.nbytes for param in model.params)
    assert peak_bytes(lambda: model.save_params("weights.safetensors")) < size / 4


def test_what_is_unsupported_is_named(refusal):
    tokenizer = fs.Tokenizer.from_pretrained("encoder")
    fs.from_pretrained("encoder", head="token", n_classes=3).save_pretrained("tagger")
    tokenizer.save_pretrained("tagger")
    assert "for `tag`" in refusal("classify tagger")
    edit(shutil.copytree("encoder", "electra") + "/config.json", model_type="electra")
    for line in "embed electra --out x.npy", "finetune electra --train tickets.csv --out out", "generate electra":
        assert "'electra', which is not supported" in (message := refusal(line)) and "bert" in message


def test_a_label_is_one_safe_field(classifier, command):
    edit("router/config.json", id2label={0: "a\tb\nc\x1b[2J", 1: "=1+1", 2: "-1"})
    (line,) = command("classify router --top 3", b"cat")[1].splitlines()
    assert set(line.split("\t")[::2]) == {r"a\tb\nc\x1b[2J", "'=1+1", "-1"}
    assert (
        json.loads(Path("router/config.json").read_bytes())["id2label"]["1"] == fs.Classifier.load("router").labels[1]
    )


def test_a_chat_goes_on_after_a_message_that_is_too_long(command, compiled):
    status, output, messages = command("chat decoder --max-tokens 2", b"cat\n" + b"x " * 300 + b"\nworld")
    first, second = command("chat decoder --max-tokens 2", b"cat\nworld")[1].split("\n")[:2]
    assert status == 1 and "the model reads 256" in messages and output == f"{first}\n\n{second}\n"
