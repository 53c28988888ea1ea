"""SmolVLM, from files to text, against what `transformers` computed (tools/record_smolvlm.py)."""

import base64
import io
import json
import shutil

import numpy as np
import openai
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet
from safetensors.numpy import load_file

import fastseq
from fastseq.data.splitting import hold_out
from fastseq.generation import engine as engines
from fastseq.serving import generation
from tests.helpers import assert_close, assert_same_bits
from tests.models.test_pretrained import SAVED, assert_recorded_gradients, edited  # noqa: F401
from tests.serving.test_server import serving
from tests.tasks.language.talker import talker

TINY = SAVED / "smolvlm"
R = load_file(TINY / "results.safetensors")
IMAGES = [R[f"image {i}"] for i in range(4)]
QUESTION = "what is it?"
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


@pytest.fixture
def generator():
    return fastseq.TextGenerator.load(TINY)


@pytest.fixture
def expected(generator, compiled):
    return generator.tokenizer.decode(R["greedy"].tolist()).lstrip(" ")


@pytest.fixture
def files(tmp_path):
    for i, image in enumerate(IMAGES):
        Image.fromarray(image).save(tmp_path / f"{i}.png")
    return [tmp_path / f"{i}.png" for i in range(4)]


@pytest.fixture
def encoded(monkeypatch):
    """The number of tiles in each call of `embed_images`."""
    counts, usual = [], fastseq.SmolVLM.embed_images
    monkeypatch.setattr(fastseq.SmolVLM, "embed_images", lambda self, x: counts.append(len(x)) or usual(self, x))
    return counts


def png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def inline(image, **others):
    url = "data:image/png;base64," + base64.b64encode(png(image)).decode()
    return {"type": "image_url", "image_url": {"url": url, **others}}


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_the_logits_loss_and_gradients_are_the_recorded_ones(either_backend):
    model = fastseq.from_pretrained(TINY)
    assert_close(model.predict(R["ids"], images=R["tiles"]), R["scores"], 1e-4)
    assert_close(model.predict(R["ids"], images=model.embed_images(R["tiles"])), R["scores"], 1e-4)
    assert_close(model.forward(R["ids"][:, :-1], R["ids"][:, 1:], images=R["tiles"]), R["loss"])
    assert_recorded_gradients(model, R)


def test_files_give_the_recorded_tokens_pixels_and_text(generator, expected, files, command):
    prompt = generator._prompter().chat_prompt(asking(*({"type": "image", "path": str(x)} for x in files)), {})
    assert prompt.ids == R["ids"][0].tolist()
    assert_close(np.stack(list(prompt.tiles)), R["tiles"], 1e-6)
    assert generator.generate(QUESTION, 12, images=files) == expected
    assert generator.generate(asking(*map(inline, IMAGES)), 12) == expected
    options = " ".join(f"--image {file}" for file in files)
    assert command(f"chat {TINY} {options} --max-tokens 12", QUESTION.encode())[:2] == (0, expected + "\n")
    typed = "".join(f"/image '{file}'\n" for file in files) + QUESTION
    assert command(f"chat {TINY} --max-tokens 12", typed.encode())[:2] == (0, expected + "\n")
    answer = generator.generate("a", 12, images=files)
    assert command(f"generate {TINY} {options} --prompt a --max-tokens 12")[:2] == (0, answer + "\n")


def test_a_batch_with_the_same_tokens_shares_only_the_same_images(either_backend):
    model = fastseq.from_pretrained(TINY)
    xs = np.array([[0, 20, 21, 22, 2, 2, 2, 2, 30]] * 3)
    ts = np.roll(xs, 1)
    together = model.log_probabilities(xs, ts, images=R["tiles"][:3])
    model.log_probabilities_backward(np.ones(3))
    summed = [np.array(grad) for grad in model.grads]
    for n in range(3):
        assert_close(model.log_probabilities(xs[:1], ts[:1], images=R["tiles"][n : n + 1]), together[n : n + 1])
        model.log_probabilities_backward(np.ones(1))
        summed = [total - grad for total, grad in zip(summed, model.grads, strict=True)]
    assert max(abs(total).max() for total in summed) < 1e-3


@pytest.mark.parametrize("chunk", [3, 17, 1024])
def test_the_engine_never_takes_one_image_for_another(compiled, chunk, monkeypatch, encoded):
    monkeypatch.setattr(engines, "PROMPT_CHUNK", chunk)
    model = fastseq.from_pretrained(TINY)
    prompt = [0, *[2] * 4, *range(20, 40), *[2] * 4]
    choices = [0, 1], [0, 2], [3, 1], [0, 1]
    engine = fastseq.Engine(model, draft=fastseq.Llama(model.vocab_size, d_model=8, n_heads=2, n_layers=1))
    requests = [engine.add(prompt, 1, images=R["tiles"][x], temperature=0, logprobs=0) for x in choices]
    list(engine.run())
    encoded.clear()
    requests.append(engine.add([*prompt, 20], 1, images=R["tiles"][[3, 1]], temperature=0, logprobs=0))
    list(engine.run())
    assert not encoded
    for request, chosen in zip(requests, [*choices, [3, 1]], strict=True):
        logits = model.predict([request.tokens[:-1]], images=R["tiles"][chosen])[0, -1]
        assert_close(request.logprobs[0].logprob, np.log(fastseq.softmax(logits).max()), 1e-4)


def test_a_chat_reads_an_image_once_and_keeps_it(compiled, generator, files, encoded):
    chat = fastseq.Chat(generator)
    chat.reply(QUESTION, 3, images=files[:1], choices=["a", "b"])
    files[0].unlink()
    encoded.clear()
    second = chat.reply("and?", 8)
    assert not encoded
    assert second == generator.generate(chat.messages[:-1], 8)


def test_a_smaller_size_or_low_detail_gives_one_tile(compiled, generator, encoded):
    low = generator.generate(asking(inline(IMAGES[3], detail="low")), 8)
    generator.image_size = 8
    assert generator.generate(QUESTION, 8, images=IMAGES[3:]) == low
    assert encoded == [1, 1]


def test_text_that_spells_the_image_token_stays_text(generator):
    prompter = generator._prompter()
    assert 2 not in prompter.chat_prompt([{"role": "user", "content": "<image>"}], {}).ids
    with pytest.raises(ValueError, match="0 images, but its template writes 1"):
        prompter.chat_prompt([{"role": "user", "content": "<image>"}], {"special": True})


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "image", "url": "http://localhost/a.png"}, "fetches no URL"),
        ({"type": "image"}, "but has nothing"),
        ({"type": "image", "image": IMAGES[0], "max_pixels": 9}, "'max_pixels'"),
        ({"type": "image_url", "image_url": "data:image/png;base64,?"}, "not valid base64"),
        ({"type": "image_url", "image_url": "data:image/png;base64,AAAA"}, "cannot be read as an image"),
        ({"type": "video", "video": "a.mp4"}, "not text or an image"),
    ],
)
def test_an_image_that_cannot_be_read_is_refused(generator, part, cause):
    with pytest.raises(ValueError, match=cause):
        generator.generate(asking(part))


def test_inline_images_have_a_limit_together(generator, monkeypatch):
    monkeypatch.setattr("fastseq.tasks.vision.tiles.MAX_PIXELS", 2000)
    with pytest.raises(ValueError, match="2,000 pixels in all"):
        generator.generate(asking(inline(IMAGES[3]), inline(IMAGES[3])))


def test_images_are_never_dropped(generator):
    with pytest.raises(ValueError, match="reads only text"):
        talker().generate(QUESTION, images=IMAGES)
    with pytest.raises(ValueError, match="reads only text"):
        talker().model.predict([[1]], images=R["tiles"])
    with pytest.raises(ValueError, match="a prompt with images has"):
        generator.generate(QUESTION, images=IMAGES * 9, truncate=True)
    for key in "image", "images":
        with pytest.raises(ValueError, match=f"has '{key}', which is not read"):
            generator.generate([{"role": "user", "content": QUESTION, key: ["a.png"]}])
    for use in (
        generator.model.predict,
        generator.model.start_decoding,
        lambda xs: fastseq.sample(generator.model, xs, 1),
    ):
        with pytest.raises(ValueError, match="image tokens, but no images"):
            use([[2] * 4])
    with pytest.raises(ValueError, match="4 image tokens, but 2 images need 4 each"):
        generator.model.predict([[2] * 4], images=R["tiles"][:2])


@pytest.mark.parametrize(
    "change",
    [{"text_config": {"model_type": "gemma"}}, {"vision_config": None}, {"scale_factor": 3}, {"image_token_id": 99}],
)
def test_a_config_that_means_something_else_is_refused(edited, change):  # noqa: F811
    with pytest.raises(ValueError, match=r"gemma|vision_config|merge_size|image_token_id"):
        edited("smolvlm", **change)


def test_each_form_of_an_example_gets_the_same_answer(expected, files, tmp_path, command):
    names = [file.name for file in files]
    rows = [
        {"prompt": QUESTION, "images": names},
        {"prompt": "<image>" * 4 + QUESTION, "images": names},
        {"messages": asking(*({"type": "image", "index": i, "text": None} for i in range(4))), "images": names},
        {"messages": asking(*({"type": "image", "image": name} for name in names))},
        {"prompt": "<image>", "images": names},
        {"prompt": QUESTION, "image": "absent.png"},
        {"prompt": "<image>" + QUESTION, "images": []},
        {"prompt": QUESTION, "image_path": "0.png"},
    ]
    status, output, _ = command(f"generate {TINY} --max-tokens 12 --input {write_lines(tmp_path / 'a.jsonl', rows)}")
    *answers, miscounted, absent, unlisted, misnamed = map(json.loads, output.splitlines())
    assert [answer["generated_text"] for answer in answers] == [expected] * 4
    assert status == 1 and "places for 1" in miscounted["error"] and "absent.png" in absent["error"]
    assert "lists no 'images'" in unlisted["error"] and "'image_path' names an image" in misnamed["error"]


def test_images_may_be_stored_in_a_parquet_file(expected, tmp_path, command):
    row = {"prompt": QUESTION, "images": [{"bytes": png(image), "path": None} for image in IMAGES]}
    parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    result = json.loads(command(f"generate {TINY} --max-tokens 12 --input {tmp_path}/a.parquet")[1])
    assert result["generated_text"] == expected
    assert base64.b64decode(result["images"][0]["bytes"]) == png(IMAGES[0])


def test_the_space_that_the_template_puts_before_an_answer_is_no_part_of_it(compiled, generator):
    (completion,) = generator.complete([QUESTION], images=IMAGES[:1], choices=["yes"])
    assert completion.text == "yes"
    assert completion.ids[:-1] == generator.tokenizer.encode(" yes")


def test_the_server_takes_only_inline_images(generator, expected, files, monkeypatch):
    with serving(generation.GenerationService(generator._prompter(), "m", 4, 512)) as client:

        def answer(*parts):
            reply = client.chat.completions.create(model="m", messages=asking(*parts), max_tokens=12)
            return reply.choices[0].message.content

        assert answer(*map(inline, IMAGES)) == expected
        urls = str(files[0]), files[0].as_uri(), str(client.base_url)
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        for part in *parts, {"type": "image", "image": str(files[0])}, inline(IMAGES[0]) | {"path": str(files[0])}:
            with pytest.raises(openai.BadRequestError, match="reads no file"):
                answer(part)
        with pytest.raises(openai.BadRequestError, match="the context holds 512"):
            answer(*map(inline, IMAGES * 9))
        monkeypatch.setattr(generation, "MOST_TILES", 0)
        with pytest.raises(openai.RateLimitError, match="images waiting"):
            answer(inline(IMAGES[0]))


@pytest.fixture
def colours(tmp_path):
    """Every example has the same question, so only its image can tell the answer."""
    rows = []
    for i in range(24):
        name = list(COLOURS)[i % 3]
        Image.new("RGB", (4 + i, 8 + 2 * i), COLOURS[name]).save(tmp_path / f"{i}.png")
        chat = [{"from": "human", "value": "<image>" + QUESTION}, {"from": "gpt", "value": name}]
        rows.append({"conversations": chat, "images": [f"{i}.png"]})
    return write_lines(tmp_path / "train.jsonl", rows)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_fine_tuning_learns_from_the_images(compiled, colours, method, tmp_path, command, encoded):
    out = tmp_path / "out"
    status, _, messages = command(
        f"finetune {TINY} --train {colours} --out {out} --method {method} --lr 0.02 --max-steps 150"
    )
    assert status == 0, messages
    assert len(encoded) <= 24
    tuned = fastseq.TextGenerator.load(out)
    for name, colour in COLOURS.items():
        assert tuned.generate(QUESTION, images=[Image.new("RGB", (50, 100), colour)]) == name
    assert_same_bits(tuned.model.image_encoder.params, fastseq.from_pretrained(TINY).image_encoder.params)
    assert tuned.evaluate_rows(colours).loss < fastseq.TextGenerator.load(TINY).evaluate_rows(colours).loss / 4


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"instruction": "<image>a", "output": "b"}, "lists no 'images'"),
        (
            {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}], "img": "0.png"},
            "'img' names",
        ),
        ({"text": "a", "image": "0.png"}, "it has an image, so it needs"),
        ({"prompt": "a", "completion": "b", "image": "absent.png"}, r"line 1: .*absent\.png"),
        ({"prompt": "a", "completion": "<image>", "image": "0.png"}, "an answer has an image"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "images": ["0.png"]}, "'images'"),
        ({"prompt": asking({"type": "image", "image": "0.png"}), "chosen": "b", "rejected": "c"}, "only text"),
    ],
)
def test_an_example_whose_image_would_be_lost_is_refused(files, tmp_path, row, cause):
    with pytest.raises(ValueError, match=cause):
        fastseq.finetune(TINY, write_lines(tmp_path / "a.jsonl", [row] * 3), tmp_path / "out")


def test_a_run_resumes_only_on_the_same_images(compiled, files, tmp_path):
    def run(out, load, **options):
        rows = [{"image": load(file), "prompt": x, "completion": "a"} for file in files * 2 for x in "abcdefgh"]
        fastseq.finetune(TINY, rows, tmp_path / out, settings={"training": {"max_steps": 1}}, **options)

    for out, load in ("names", str), ("objects", lambda file: Image.fromarray(fastseq.read_image(file))):
        run(out, load)
        run(out, load, resume=True)
        Image.new("RGB", (3, len(out))).save(files[0])
        with pytest.raises(ValueError, match="on other data"):
            run(out, load, resume=True)


def test_one_images_questions_are_held_out_even_if_they_are_many():
    split = hold_out([i // 30 for i in range(360)], 20, [""] * 360, print)
    assert split.valid == list(range(30))


def test_a_template_in_the_processors_own_file_is_used(expected, tmp_path):
    shutil.copytree(TINY, tmp_path, dirs_exist_ok=True)
    template = tmp_path / "chat_template.jinja"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    assert fastseq.TextGenerator.load(tmp_path).generate(QUESTION, 12, images=IMAGES) == expected


def test_an_adapter_opens_in_peft(compiled, colours, tmp_path):
    tuned = fastseq.finetune(TINY, colours, tmp_path / "out", settings={"training": {"max_steps": 20}}, progress=False)
    logits = tuned.model.predict(R["ids"], images=R["tiles"])
    assert abs(logits - R["scores"]).max() > 1e-3
    peft, torch, transformers = map(pytest.importorskip, ["peft", "torch", "transformers"])
    theirs = peft.PeftModel.from_pretrained(
        transformers.AutoModelForImageTextToText.from_pretrained(TINY), tmp_path / "out"
    )
    found = theirs(input_ids=torch.tensor(R["ids"]), pixel_values=torch.tensor(R["tiles"][None])).logits
    assert_close(found.detach().numpy(), logits, 1e-4)


@pytest.mark.parametrize(("weights", "tolerance"), [("bfloat16", 0.03), ("int8", 0.1)])
def test_compressed_weights_reach_the_image_encoder(compiled, weights, tolerance):
    model = fastseq.from_pretrained(TINY, weights=weights)
    assert model.named_params()["image_encoder.layers.2.blocks.0.feed_forward.up.W"].format == weights
    assert_close(model.predict(R["ids"], images=R["tiles"]), R["scores"], tolerance)


@pytest.mark.parametrize("checkpoint_type", ["idefics3", "smolvlm"])
def test_a_saved_folder_opens_here_and_in_transformers(generator, expected, tmp_path, checkpoint_type):
    generator.model.config.checkpoint_type = checkpoint_type
    del generator.model.preprocessing["image_processor_type"]
    generator.save(tmp_path)
    assert fastseq.TextGenerator.load(tmp_path).generate(QUESTION, 12, images=IMAGES) == expected
    transformers = pytest.importorskip("transformers")
    folder = tmp_path if checkpoint_type == "idefics3" else TINY  # the other processor needs torchvision
    processor = transformers.AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template(asking(*[{"type": "image"}] * 4), add_generation_prompt=True)
    inputs = processor(text=text, images=list(map(Image.fromarray, IMAGES)), return_tensors="pt")
    logits = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)(**inputs).logits
    assert_close(logits.detach().numpy(), R["scores"], 1e-4)
