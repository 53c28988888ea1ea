"""The inputs of each case, which every library gets alike, and tiny stand-ins for a quick run without downloads."""

import shutil
import subprocess
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest

import fastseq
from benchmarks.checkpoints import cases
from benchmarks.checkpoints.cases import Padded, Speech, Topics
from fastseq.tasks.base import Task
from fastseq.tasks.speech.chunks import split_into_chunks

RATE = 16_000
BATCH_SIZE = 32
SYSTEM_PROMPT = (
    "You translate the captions of photographs from English into German for a news agency. Keep every name and number "
    "as it is written, use the present tense, and choose everyday words over technical ones. Answer with the "
    "translation alone, as a single sentence, and never add a comment or a greeting."
)
SUBJECTS = "The doctor", "My brother", "A student", "The teacher", "Her father"
ACTIONS = "went to the market in the morning", "is reading a book about history", "will travel to the city next year"
BART_IDS = {"start_id": 1, "end_id": 1, "pad_id": -1}  # for a vocabulary that is learned here
WHISPER_TOKENS = "endoftext", "startoftranscript", "en", "translate", "transcribe", "nospeech", "notimestamps"


def padded(sequences: list[list[int]], pad_id: int = 0) -> Padded:
    lengths = np.array(list(map(len, sequences)))
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, pad_id)
    ids[mask] = np.concatenate(sequences)
    return Padded(ids, mask)


def _write_stand_in(folder: str) -> None:
    """Every weight is a bfloat16 value, as in the published checkpoints. The tokenizer is SmolLM2's."""
    np.random.seed(0)
    if folder == cases.GEMMA:
        model = fastseq.Gemma3(262_144)
        for param in model.params:
            param.view(np.uint32)[...] &= 0xFFFF0000
    else:
        smollm = fastseq.from_pretrained(cases.SMOLLM)
        model = fastseq.Llama(**smollm.architecture() | {"model_type": "mistral", "window": 128}, init_std=0)
        model.params = list(smollm.params)
    Task(model, fastseq.Tokenizer.from_pretrained(cases.SMOLLM)).save(folder)


class Inputs:
    """The texts are Multi30k's validation set."""

    image_size = 224
    photograph_size = 800, 1066  # what a 4:3 photograph is resized to

    def __init__(self, model: str, folder: Path) -> None:
        self.model = model
        self._folder = folder
        if model == cases.TRANSLATOR:
            pairs = fastseq.read_parallel(*fastseq.datasets.multi30k())
            if not Path(model, "model.safetensors").exists():
                fastseq.train_translation(pairs, None, model, preset="tiny")
        if model in (cases.GEMMA, cases.MISTRAL) and not Path(model, "config.json").exists():
            _write_stand_in(model)

    @cached_property
    def _tokenizer(self) -> fastseq.Tokenizer:
        return fastseq.Tokenizer.from_pretrained(self.model)

    def _pairs(self, count: int) -> list[tuple[str, str]]:
        return list(zip(*fastseq.read_parallel(*fastseq.datasets.multi30k("valid")), strict=True))[:count]

    def _running_text(self, count: int) -> list[int]:
        return self._tokenizer.encode(" ".join(english for english, _ in self._pairs(400)))[:count]

    def _encoded(self, count: int, prefix: str = "") -> list[list[int]]:
        ids, mask, _ = self._tokenizer.encode_padded([prefix + english for english, _ in self._pairs(count)])
        return Padded(ids, mask).sequences()

    def short_prompt(self) -> list[int]:
        return self._running_text(4)

    def long_prompt(self) -> list[int]:
        return self._running_text(512)

    def longer_prompt(self) -> list[int]:
        return self._running_text(2048)

    def document(self) -> list[Padded]:
        return [padded([self._running_text(4096)])]

    def article(self) -> str:
        return self._tokenizer.decode(self._running_text(510))

    def topics(self) -> Topics:
        return Topics([english for english, _ in self._pairs(16)], ["sports", "work", "travel", "animals"])

    def texts(self) -> Padded:
        ids = np.reshape(self._running_text(4 * 129), (4, -1))
        return Padded(ids[:, :-1], np.ones_like(ids[:, 1:], bool), ids[:, 1:])

    def chats(self) -> Padded:
        inputs = []
        labels = []
        for english, german in self._pairs(16):
            messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": english}]
            prompt = self._tokenizer.encode_chat(messages, add_generation_prompt=True)
            answer = [*self._tokenizer.encode(german), self._tokenizer.end_id]
            inputs.append(prompt + answer[:-1])
            labels.append([-1] * (len(prompt) - 1) + answer)
        return padded(inputs)._replace(labels=padded(labels, -1).ids)

    def labelled(self) -> Padded:
        batch = padded(self._encoded(BATCH_SIZE))
        return batch._replace(labels=np.arange(len(batch.ids)) % 2)

    def sentences(self) -> list[Padded]:
        """They are sorted by length, as sentence-transformers sorts them."""
        sequences = sorted(self._encoded(512), key=len)
        return [padded(sequences[start : start + BATCH_SIZE]) for start in range(0, len(sequences), BATCH_SIZE)]

    def sources(self) -> Padded:
        return padded(self._encoded(BATCH_SIZE, "translate English to German: "))

    def lines(self) -> list[str]:
        return [english for english, _ in self._pairs(1000)]

    def images(self) -> np.ndarray:
        return np.random.default_rng(0).standard_normal((4, 3, self.image_size, self.image_size), np.float32)

    def photograph(self) -> np.ndarray:
        return np.random.default_rng(0).standard_normal((1, 3, *self.photograph_size), np.float32)

    def scene(self) -> np.ndarray:
        """A red disc on a blue sky, as uint8 (480, 640, 3). SmolVLM makes 13 tiles of it."""
        y, x = np.mgrid[:480, :640]
        sky = np.stack([y // 4, y // 3, 255 - y // 8], axis=2)
        return np.where(np.hypot(x - 400, y - 200)[..., None] < 90, [220, 30, 30], sky).astype(np.uint8)

    def _samples(self) -> np.ndarray:
        if not shutil.which("espeak-ng"):
            pytest.skip("espeak-ng, which speaks the sentences, is not installed")
        text = " ".join(f"{SUBJECTS[i % len(SUBJECTS)]} {ACTIONS[i % len(ACTIONS)]}." for i in range(44))
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", self._folder / "speech.wav", text], check=True)
        return fastseq.read_audio(self._folder / "speech.wav")

    def speech(self) -> Speech:
        samples = self._samples()
        chunks = split_into_chunks([samples], 30 * RATE)
        return Speech(samples, np.stack([fastseq.log_mel(chunk.samples) for chunk in chunks]))


class TinyInputs(Inputs):
    """Replaces the model with a tiny random one of the same family, and the data with a few sentences."""

    image_size = 32
    photograph_size = 32, 48

    def __init__(self, model: str, folder: Path) -> None:
        super().__init__(str(folder / "tiny"), folder)
        if model == cases.SMOLVLM:  # its tokenizer and its processor have to fit it
            self.model = str(Path(__file__).parents[2] / "tests/fixtures/pretrained/smolvlm")
            return
        np.random.seed(0)
        tokenizer = fastseq.Tokenizer.train([*ACTIONS, SYSTEM_PROMPT], "word")
        if model != cases.BART:  # whose EOS must stay the one in BART_IDS
            tokenizer.add_tokens([f"<|{name}|>" for name in WHISPER_TOKENS], special=True)
        tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
        sizes = {"d_model": 64, "n_heads": 2, "n_layers": 1, "d_ff": 64}
        V = len(tokenizer)
        build = {
            cases.GPT2: lambda: fastseq.GPT(V, **sizes),
            cases.SMOLLM: lambda: fastseq.Llama(V, **sizes),
            cases.MINILM: lambda: fastseq.Bert(V, head="none", **sizes),
            cases.T5: lambda: fastseq.T5(V, head_width=32, **sizes),
            cases.MPNET: lambda: fastseq.MPNet(V, head="none", **sizes),
            cases.MODERNBERT: lambda: fastseq.ModernBert(V, **sizes | {"n_layers": 2}, local_attention=4),
            cases.BART: lambda: fastseq.Bart(V, **BART_IDS, **sizes),
            cases.BART_NLI: lambda: fastseq.BartClassifier(V, n_classes=2, **BART_IDS, **sizes),
            cases.GEMMA: lambda: fastseq.Gemma3(V, head_width=32, window=8, **sizes),
            cases.MISTRAL: lambda: fastseq.Llama(V, model_type="mistral", window=8, **sizes),
            cases.TRANSLATOR: lambda: fastseq.Transformer(V, **sizes),
            cases.VIT: lambda: fastseq.ViT(3, image_size=self.image_size, **sizes),
            cases.DETR: lambda: fastseq.DETR(3, depths=(1, 1), widths=(8, 16), stem_width=4, n_queries=4, **sizes),
            cases.WHISPER: lambda: fastseq.Whisper(V, start_id=V - 6, n_positions=50, max_len=9, **sizes),
        }
        tiny = build[model]()
        if model == cases.BART_NLI:
            tiny.labels = ["contradiction", "entailment"]
        if model == cases.BART:
            tiny.table.params[1][:3] = -99  # the output bias of the special tokens, which decode to no text
        if model == cases.WHISPER:
            tiny.generation = {"skip_ids": [tokenizer.start_id, tokenizer.end_id]}  # which decode to no text
        Task(tiny, tokenizer).save(self.model)

    def _pairs(self, count: int) -> list[tuple[str, str]]:
        return [(action, action) for action in ACTIONS]

    def _running_text(self, count: int) -> list[int]:
        return super()._running_text(min(count, 16))

    def _samples(self) -> np.ndarray:
        return np.pad(np.sin(np.arange(RATE // 4, dtype=np.float32)), RATE // 8)  # a beep
