"""Every family through save, adapter, export and quantise, in every order, as the user's task and its peers see it."""

import dataclasses
import importlib.util
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import fastseq as fs
from fastseq.cli import main
from fastseq.models import registry
from fastseq.weights.lora import lora_layers
from fastseq.weights.quantizing import is_quantized
from tests.helpers import FIXTURES, assert_close, lively, normal
from tests.models.test_own_family import Tiny, TinyConfig
from tests.tasks.test_speech import RATE, spoken, vocabulary

TEXTS = ["the cat sat on the mat and the dog sat on the cat", "a dog"]
IMAGE = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
SIZES = {"d_model": 16, "n_heads": 2, "n_layers": 1, "d_ff": 24}
HEAD = {"head": "sequence", "n_classes": 3}
BART_IDS = {"start_id": 1, "end_id": 1, "pad_id": 2, "max_len": 32}
POOLING = {
    "modules.json": [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(["Transformer", "Pooling", "Normalize"])
    ],
    "1_Pooling/config.json": {"word_embedding_dimension": 16, "pooling_mode": "max"},
    "sentence_bert_config.json": {"max_seq_length": 9},
    "config_sentence_transformers.json": {"prompts": {"q": "dog "}, "default_prompt_name": "q"},
}


@dataclasses.dataclass(kw_only=True)
class OwnEncoderConfig(TinyConfig):
    model_types = ("own-encoder",)


@dataclasses.dataclass(kw_only=True)
class OwnTranslatorConfig(TinyConfig):
    model_types = ("own-translator",)


def own_views(model, arrays):
    return {name.replace(".W", ".weight"): x for name, x in arrays.items()}


class OwnEncoder(fs.EncoderModel, fs.PretrainedModel):
    config_class = OwnEncoderConfig
    checkpoint_views = own_views
    head = "sequence"

    def __init__(self, vocab_size, *, init_std=0.02, **settings):
        self.config = OwnEncoderConfig(vocab_size=vocab_size, **settings)
        fresh = fs.Fresh(self.config.d_model, init_std)
        self.table = fresh.table(vocab_size)
        self.body = fs.Residual(fresh.attention(2), fresh.norm())
        self.output_layer = fresh.affine(self.config.d_model, 3)
        self.loss_layer = fs.TimeSoftmaxWithLoss()

    def encoder_forward(self, x, type_ids, seq, needs_dx):
        return self.call(self.body, x, seq=seq)

    def encoder_backward(self, dhs):
        return self.body.backward(dhs)


class OwnTranslator(fs.EncoderDecoderModel, fs.PretrainedModel):
    config_class = OwnTranslatorConfig
    checkpoint_views = own_views

    def __init__(self, vocab_size, *, init_std=0.02, **settings):
        self.config = OwnTranslatorConfig(vocab_size=vocab_size, **settings)
        self.table = fs.Fresh(self.config.d_model, init_std).table(vocab_size)
        self.encoder = fs.EncoderStack.create(1, self.config.d_model, 2, 8)
        self.decoder = fs.DecoderStack.create(1, self.config.d_model, 2, 8)
        self.loss_layer = fs.TimeSoftmaxWithLoss()

    def encoder_forward(self, x, seq, needs_dx):
        return self.call(self.encoder, x, seq=seq)

    def encoder_backward(self, dmemory):
        return self.encoder.backward(dmemory)

    def decoder_forward(self, x, seq, needs_dx):
        return self.call(self.decoder, x, seq=seq)

    def decoder_backward(self, dhs):
        return self.decoder.backward(dhs)


class Result(NamedTuple):
    numbers: np.ndarray
    words: object


def generated(task):
    task.model.reset_state()
    return Result(task.model.predict([task.tokenizer.encode(TEXTS[0])]), task.generate("the", 6, temperature=0))


def translated(task):
    source = [*task._prefix_ids(), *task.tokenizer.encode(TEXTS[0]), task.tokenizer.end_id]
    return Result(task.model.predict([source], [[0, 3]]), (task.prefix, task.translate(TEXTS, 1)))


def transcribed(task):
    features = task.features(spoken(["low"]))[None]
    return Result(task.model.predict(features, [[8, 9]]), task.transcribe(spoken(["low"]), rate=RATE).text)


def detected(task):
    found = task.detect(IMAGE, threshold=0)
    return Result(np.sort([[x.probability, *np.divide(x.box, 50)] for x in found], axis=0), task.labels)


USES = {
    fs.TextGenerator: generated,
    fs.Translator: translated,
    fs.Transcriber: transcribed,
    fs.Detector: detected,
    fs.Classifier: lambda task: Result(task.probabilities(TEXTS), task.labels),
    fs.Embedder: lambda task: Result(task.embed(TEXTS), task.max_length),
    fs.ImageClassifier: lambda task: Result(task.probabilities([IMAGE]), task.labels),
}
# The task, and what makes the model from a vocabulary's size, or else its folder among the fixtures.
FAMILIES = {
    "gpt2": (fs.TextGenerator, lambda V: fs.GPT(V, max_len=64, **SIZES)),
    "llama": (fs.TextGenerator, lambda V: fs.Llama(V, n_kv_heads=1, **SIZES)),
    "qwen3": (fs.TextGenerator, lambda V: fs.Llama(V, model_type="qwen3", tied=False, **SIZES)),
    "gemma3": (fs.TextGenerator, lambda V: fs.Gemma3(V, head_width=8, window=4, **SIZES)),
    "xl": (fs.TextGenerator, lambda V: fs.TransformerXL(V, **SIZES)),
    "lstm": (fs.TextGenerator, lambda V: fs.BetterRnnlm(V, 8, 8)),
    "transformer": (fs.Translator, lambda V: fs.Transformer(V, **SIZES)),
    "t5": (fs.Translator, lambda V: fs.T5(V, head_width=8, **SIZES)),
    "bart": (fs.Translator, lambda V: fs.Bart(V, **BART_IDS, **SIZES)),
    "bart classifier": (fs.Classifier, lambda V: fs.BartClassifier(V, n_classes=3, **BART_IDS, **SIZES)),
    "mpnet": (fs.Classifier, lambda V: fs.MPNet(V, **HEAD, **SIZES)),
    "modernbert": (fs.Classifier, lambda V: fs.ModernBert(V, pooling="mean", **HEAD, **SIZES)),
    "bert": (fs.Classifier, lambda V: fs.Bert(V, **HEAD, **SIZES)),
    "roberta": (fs.Classifier, lambda V: fs.Bert(V, model_type="roberta", pad_id=2, **HEAD, **SIZES)),
    "distilbert": (fs.Classifier, lambda V: fs.Bert(V, model_type="distilbert", **HEAD, **SIZES)),
    "regression": (fs.Classifier, lambda V: fs.Bert(V, **HEAD, **SIZES)),
    "xlnet": (fs.Classifier, lambda V: fs.XLNet(V, **HEAD, **SIZES)),
    "sentence-transformer": (fs.Embedder, lambda V: fs.Bert(V, head="none", **SIZES)),
    "whisper": (fs.Transcriber, lambda V: fs.Whisper(V, start_id=8, n_mels=12, n_positions=25, max_len=9, **SIZES)),
    "vit": (fs.ImageClassifier, "vit"),
    "detr": (fs.Detector, "detr"),
    "own language model": (fs.TextGenerator, Tiny),
    "own classifier": (fs.Classifier, OwnEncoder),
    "own embedder": (fs.Embedder, OwnEncoder),
    "own translator": (fs.Translator, OwnTranslator),
}
ONLY_FOR_FASTSEQ = "xl", "lstm", "transformer"
TUNED = "gemma3", "mpnet", "modernbert", "bart classifier", "own language model", "own classifier", "own translator"


def write_first_folder(name):
    kind, make = FAMILIES[name]
    if isinstance(make, str):
        shutil.copytree(FIXTURES / "pretrained" / make, "model")
        return
    tokenizer = vocabulary() if kind is fs.Transcriber else fs.Tokenizer.train(TEXTS, "word")
    model = lively(make(len(tokenizer)))
    model.labels = ["b", "c", "a"] if kind is fs.Classifier else None
    kind(model, tokenizer, **({"prefix": "a cat"} if name in ("t5", "bart") else {})).save("model")
    changes = POOLING if kind is fs.Embedder else {}
    if name == "regression":
        changes = {"config.json": json.loads(Path("model/config.json").read_bytes()) | {"problem_type": "regression"}}
    for file_name, content in changes.items():
        Path("model", file_name).parent.mkdir(exist_ok=True)
        Path("model", file_name).write_text(json.dumps(content))


def peers_result(task, folder):
    """What the same numbers are in transformers, which opens an adapter through PEFT, or in sentence-transformers."""
    import torch
    import transformers

    if isinstance(task, fs.Embedder):
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(folder).encode(TEXTS)
    if isinstance(task, fs.ImageClassifier | fs.Detector):
        is_detector = isinstance(task, fs.Detector)
        processor = transformers.DetrImageProcessorPil if is_detector else transformers.ViTImageProcessorPil
        inputs = processor.from_pretrained(folder)(IMAGE, return_tensors="pt")
        auto = transformers.AutoModelForObjectDetection if is_detector else transformers.AutoModelForImageClassification
        found = auto.from_pretrained(folder)(**inputs)
        if not is_detector:
            return found.logits.softmax(-1).detach()
        centres, sides = found.pred_boxes[0].detach().split(2, dim=1)
        corners = torch.hstack([centres - sides / 2, centres + sides / 2]) * torch.tensor([56, 40] * 2) / 50
        return np.sort(torch.column_stack([found.logits[0].softmax(-1)[:, :-1].amax(1), corners]).detach(), axis=0)
    if isinstance(task, fs.Transcriber):
        features = torch.tensor(task.features(spoken(["low"]))[None])
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
        return model(features, decoder_input_ids=torch.tensor([[8, 9]])).logits.detach()
    has_tokenizer = Path(folder, "tokenizer.json").exists()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder if has_tokenizer else "model")
    if isinstance(task, fs.Classifier):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        inputs = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
        logits = model(**inputs).logits.detach()
        return logits if model.config.problem_type == "regression" else logits.softmax(-1)
    if isinstance(task, fs.Translator):
        source = [*tokenizer(f"a cat {TEXTS[0]}", add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        source = [tokenizer.bos_token_id] * task.model.begins_with_bos + source
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        return model(torch.tensor([source]), decoder_input_ids=torch.tensor([[0, 3]])).logits.detach()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert model.generation_config.bos_token_id == task.tokenizer.start_id
    return model(**tokenizer(TEXTS[0], return_tensors="pt", return_token_type_ids=False)).logits.detach()


def take(step, kind, source, out):
    """Takes one step. Returns the task that `out` must open as, or None if the step is refused."""
    task = kind.load(source)
    if step == "adapter":
        fs.add_lora(task.model, rank=2)
        for layer in lora_layers(task.model).values():
            layer.B[...] = 0.05 * normal(*layer.B.shape)
        fs.save_adapter(task.model, out)
    elif step == "save":
        task.save(out)
    elif step == "export":
        return None if main(["export", source, "--out", out]) else task
    else:
        status = main(["quantize", source, "--weights", "int8", "--out", out])
        return None if status else kind.load(source, weights="int8")
    return task


def walk(name, steps, check_peers):
    kind = FAMILIES[name][0]
    source = "-".join(["model", *steps])
    for step in [step for step in ("save", "adapter", "export", "quantize") if step not in steps]:
        out = f"{source}-{step}"
        is_unmerged = steps[-1:] == ["adapter"] and (name == "lstm" or "quantize" in steps)
        if is_unmerged and step == "save":
            with pytest.raises(ValueError, match="saved by save_adapter"):
                take(step, kind, source, out)
            continue
        expected = take(step, kind, source, out)
        is_refused = step == "export" and (name in ONLY_FOR_FASTSEQ or "quantize" in steps)
        is_refused |= step == "quantize" and name == "lstm"  # whose only linear layer is tied to its embedding
        assert (expected is None) == is_refused == (not Path(out).exists()), out
        if is_refused:
            continue
        task = kind.load(out)
        found, wanted = USES[kind](task), USES[kind](expected)
        assert is_quantized(task.model) == ("quantize" in [*steps, step])
        assert_close(found.numbers, wanted.numbers, 2e-5)
        assert found.words == wanted.words, out
        if check_peers and not is_quantized(task.model):
            assert_close(peers_result(task, out), found.numbers, 1e-4)
        walk(name, [*steps, step], check_peers)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    for family in Tiny, OwnEncoder, OwnTranslator:
        fs.register_family(family)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_order_of_steps_reopens_as_the_same_task_or_is_refused(name, compiled, recwarn):
    write_first_folder(name)
    has_peers = all(map(importlib.util.find_spec, ["transformers", "peft", "sentence_transformers"]))
    walk(name, [], has_peers and name not in ONLY_FOR_FASTSEQ and not name.startswith("own"))


@pytest.mark.parametrize("name", TUNED)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_family_is_fine_tuned(name, method, compiled):
    write_first_folder(name)
    kind = FAMILIES[name][0]
    keys = ("text", "label") if kind is fs.Classifier else ("prompt", "completion")
    rows = [dict(zip(keys, (f"{x} {y}", x), strict=True)) for x in ("cat", "dog", "mat") for y in ("sat", "on", "and")]
    tuned = fs.finetune("model", rows, "tuned", method=method, settings={"training": {"max_steps": 3}}, progress=False)
    assert_close(USES[kind](kind.load("tuned")).numbers, USES[kind](tuned).numbers)
    assert np.abs(USES[kind](kind.load("model")).numbers - USES[kind](tuned).numbers).max() > 1e-5
