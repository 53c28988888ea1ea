"""The commands on checkpoints, and on the folders that `export` and `save` write."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fastseq
from fastseq import TextGenerator, Tokenizer, Translator
from tests.helpers import FIXTURES, assert_close, lively
from tests.models.catalog import SIZES
from tests.tasks.language.test_commands import SENTENCES, perplexity, train, workplace  # noqa: F401
from tests.tokenizer.tokenizer_cases import FOLDER, ours


def checkpoint(tokenizer_name, kind=fastseq.Llama, **options):
    """A random model beside one of the tiny tokenizers."""
    folder = shutil.copytree(FOLDER / tokenizer_name, "model", ignore=shutil.ignore_patterns("config.json"))
    model = lively(kind(len(Tokenizer.from_pretrained(FOLDER / tokenizer_name)), max_len=32, **SIZES, **options))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("arch", ["gpt", "llama"])
def test_a_trained_folder_is_exported_with_its_tokenizer(arch, command, compiled):
    assert command(train(arch, 20))[0] == command("export run --out out")[0] == 0
    for options in "--seed 1", "--seed 1 --temperature 9 --prompt 吾輩Ω<0x41></s>":
        assert command(f"generate out {options}") == command(f"generate run {options}")
    assert perplexity(command, "out --text text") == perplexity(command, "run --text text")

    transformers = pytest.importorskip("transformers")
    generator, text = TextGenerator.load("run"), "吾輩は Ω <0x41> 猫\n"
    other, report = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    theirs = transformers.AutoTokenizer.from_pretrained("out")
    ids = generator.tokenizer.encode(text)[:16]
    assert not any(report.values()) and theirs(text).input_ids == generator.tokenizer.encode(text)
    assert theirs.decode(theirs(text).input_ids, skip_special_tokens=True) == text
    batch = theirs(text, return_tensors="pt", truncation=True, max_length=16)
    assert_close(other(**batch).logits.detach().numpy(), generator.model.predict([ids]))


def test_export_refuses_by_name_and_overwrites_nothing(refusal):
    checkpoint("smollm")
    assert "no class for a TransformerXL" in refusal("export saved --out out")
    assert "no class for a Transformer;" in refusal(f"export {FIXTURES / 'translator_v1'} --out out")
    assert "holds a run" in refusal("export model --out saved")
    assert "is a text encoder" in refusal(f"generate {FIXTURES / 'pretrained' / 'masked'}")
    assert "has no revision" in refusal("generate model --revision main")
    assert not Path("out").exists()


def test_a_run_keeps_what_its_checkpoint_said_of_marks_chats_and_sampling(command, compiled):
    start = checkpoint("smollm", model_type="qwen3", n_kv_heads=1, tied=False)
    Path("model/generation_config.json").write_text('{"eos_token_id": [0, 2], "do_sample": true, "top_k": 5}')
    Path("text").write_text("Hello world, the cat sat on the mat.\n" * 30)
    assert command("train lm --text text --init model --max-steps 3 --out run")[0] == 0
    assert (
        command("train lm --text text --max-steps 5 --out run --resume")[0] == command("export run --out out")[0] == 0
    )
    for generator in map(TextGenerator.load, ("run", "out")):
        assert generator.model.generation["end_id"] == [0, 2] and generator.model.generation["top_k"] == 5
        assert ours(generator.tokenizer) == ours(Tokenizer.from_pretrained("model"))
        assert generator.model.architecture() == start.architecture()
        assert 0 < np.abs(generator.model.params[0] - start.params[0]).max() < 0.01


def always_writing(model, token):
    model.stack.final_norm.params[0][...] = 0
    model.stack.final_norm.params[1][...] = 1
    model.table.W[token] = 99


@pytest.mark.parametrize("mark", ["</s>", "<unk>"])
def test_generation_stops_at_the_checkpoints_own_marks(mark, compiled):
    checkpoint("gpt2_with_other_marks", fastseq.GPT)
    vocabulary = json.loads(Path("model/vocab.json").read_bytes())
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": [vocabulary["<unk>"]]}))
    generator = TextGenerator.load("model")
    always_writing(generator.model, vocabulary["t"])
    assert generator.generate("the", 3) == "ttt"
    generator.model.table.W[vocabulary[mark]] = 999
    assert generator.generate("the", 10**6) == ""


def test_a_prompt_gets_the_start_mark_that_the_template_has_once(compiled):
    model = checkpoint("llama3")
    generator = TextGenerator.load("model")
    tokenizer = generator.tokenizer
    (ids,) = fastseq.sample(model, [[1, *tokenizer.encode("the cat")]], 9, seed=3, end_id=2)
    expected = tokenizer.decode(ids).rstrip("\ufffd")
    assert generator.generate("the cat", 9, seed=3) == expected
    assert generator.generate("<|im_start|>the cat", 9, seed=3, special=True) == expected


def test_marks_in_a_corpus_are_marks_on_request(command, compiled):
    Path("text").write_text("吾輩は猫である。</s>" * 200, "utf-8")
    assert command(f"{train('gpt', 60)} --special")[0] == 0
    assert command("train lm --text text --out run --resume --max-steps 70")[0] == 0
    assert command("generate run --temperature 0")[1] == "吾輩は猫である。\n"
    assert perplexity(command, "run --text text") < 1.5 < perplexity(command, "run --text text --no-special")


MADE_IN_PYTHON = {
    "gpt": lambda V: fastseq.GPT(V, max_len=9, **SIZES),
    "llama": lambda V: fastseq.Llama(V, n_kv_heads=1, rope_scaling={"rope_type": "linear", "factor": 2}, **SIZES),
    "xl": lambda V: fastseq.TransformerXL(V, mem_len=5, **SIZES),
    "xl_post_norm": lambda V: fastseq.TransformerXL(V, pre_norm=False, **SIZES),
    "lstm": lambda V: fastseq.BetterRnnlm(V, 4, 4),
}


@pytest.mark.parametrize("name", MADE_IN_PYTHON)
def test_a_language_model_made_in_python_is_saved_for_the_commands(name, command, compiled):
    tokenizer = Tokenizer.train([SENTENCES], "char")
    generator = TextGenerator(lively(MADE_IN_PYTHON[name](len(tokenizer))), tokenizer, 8)
    generator.save("made")
    generator.save("made")
    assert command("generate made --seed 1")[1] == generator.generate(seed=1) + "\n"
    assert command("evaluate made --text text")[1] == f"{generator.evaluate('text')}\n"
    assert command("train lm --text text --init made --max-steps 1 --out run")[0] == 0
    with pytest.raises(FileExistsError, match="would be overwritten"):
        generator.save("run")


def test_so_is_a_translator(command, compiled):
    tokenizer = Tokenizer.train(["a b c d"], "word")
    translator = Translator(lively(fastseq.Transformer(len(tokenizer), n_decoder_layers=1, **SIZES)), tokenizer)
    translator.save("made")
    assert command("translate made", b"a b\n")[1] == translator.translate(["a b"])[0] + "\n"
    translator.model.encoder.blocks[0].feed_forward = fastseq.Tanh()
    with pytest.raises(ValueError, match=r"cannot describe .*feed_forward"):
        translator.save("other")


def test_a_model_that_settings_cannot_describe_is_refused():
    tokenizer = Tokenizer.train(["a b c d"], "word")
    with pytest.raises(ValueError, match="cannot describe a Rnnlm; see register"):
        TextGenerator(fastseq.Rnnlm(len(tokenizer), 4, 4), tokenizer).save("made")


def test_an_end_mark_is_drawn_once_an_exported_model_has_been_trained_on_it(command, compiled):
    assert command(train("gpt", 2))[0] == command("export run --out out")[0] == 0
    assert TextGenerator.load("out").model.generation["skip_ids"] == [0, 1]
    Path("text").write_text("吾輩は猫である。</s>" * 200, "utf-8")
    assert command("train lm --text text --init out --special --max-steps 1 --out again")[0] == 0
    assert TextGenerator.load("again").model.generation["skip_ids"] == [0]


def test_a_model_that_fit_trained_on_eos_stops_there(compiled):
    tokenizer = Tokenizer.train(["a b"], "word")
    ids = np.array([[*tokenizer.encode("a b"), tokenizer.end_id]])
    model = fastseq.GPT(len(tokenizer), max_len=9, **SIZES)
    fastseq.fit(model, fastseq.AdamW(0.02), [(ids[:, :-1], ids[:, 1:])], fastseq.TrainingPlan(max_steps=150))
    assert TextGenerator(model, tokenizer).generate("a", temperature=0) == " b"
    assert TextGenerator.load("saved").model.generation["skip_ids"] == [0, 1]  # which never saw it


def test_words_are_learned_without_the_marks_beside_them(compiled):
    Path("text").write_text("the cat sat</s>\n" * 50)
    settings = {"text": {"tokenizer": "word", "special": True}, "training": {"max_steps": 1}}
    generator = fastseq.train_lm("text", "run", settings=settings, progress=False)
    assert generator.evaluate("text", special=True).unknown == 0


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.5}, {"top_k": 3, "repetition_penalty": 2}])
def test_the_way_of_drawing_is_saved(options, compiled):
    checkpoint("smollm")
    Path("model/generation_config.json").write_text('{"max_new_tokens": 7, "do_sample": true}')
    generator = TextGenerator.load("model")
    assert generator.model.generation == {"top_k": 50}  # as in transformers
    generator.model.generation = options
    generator.save("own")
    generator.save_pretrained("out")
    for folder in "own", "out":
        assert TextGenerator.load(folder).generate("the", 30, seed=1) == generator.generate("the", 30, seed=1)
    assert json.loads(Path("out/generation_config.json").read_bytes())["max_new_tokens"] == 7


@pytest.mark.parametrize("options", [{"eos_token_id": 2}, {"top_p": 7}, {"end_id": 10**7}])
def test_a_wrong_way_of_drawing_is_refused_before_anything_is_written(options):
    with pytest.raises((ValueError, IndexError), match=next(iter(options))):
        fastseq.GPT(9, **SIZES).save_pretrained("out", generation=options)
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_no_save_writes_over_a_file_that_no_save_made(name, refusal):
    model = checkpoint("smollm")
    Path("out").mkdir()
    Path("out", name).write_text('{"my": "own"}')
    for save in model.save_pretrained, TextGenerator.load("model").save:
        with pytest.raises(FileExistsError):
            save("out")
    assert f"{name} would be lost" in refusal("export model --out out")
    assert [path.read_text() for path in Path("out").iterdir()] == ['{"my": "own"}']


def test_what_transformers_would_compute_otherwise_is_refused():
    class Sharper(fastseq.GPT):
        def predict(self, xs):
            return 2 * super().predict(xs)

    tokenizer = Tokenizer.train(["a b"], "word")
    refused = {
        "another predict method": Sharper(9, **SIZES),
        "does not divide": fastseq.Llama(9, d_model=10, n_heads=4, head_width=2, n_layers=1),
        "Qwen's tokenizer": fastseq.Llama(9, model_type="qwen2", **SIZES),
    }
    for cause, model in refused.items():
        with pytest.raises(ValueError, match=cause):
            TextGenerator(model, tokenizer).save_pretrained("out")
