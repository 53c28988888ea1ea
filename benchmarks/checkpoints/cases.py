"""The cases on pretrained models, and the libraries that each is compared with."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

CONVERTED = Path("build/converted")  # checkpoints in the other libraries' formats
LORA_RANK = 8
LEARNING_RATE = 1e-4  # so that a few steps lower the loss by more than int8's rounding moves it
BEAM_SIZE = 4
QUESTION = "describe this image"

GPT2 = "distilbert/distilgpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
MPNET = "sentence-transformers/all-mpnet-base-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
BART = "facebook/bart-large-cnn"
BART_NLI = "facebook/bart-large-mnli"
GEMMA = str(CONVERTED / "gemma3")  # random weights, in the shape of Gemma 3 270M
MISTRAL = str(CONVERTED / "mistral")  # SmolLM2-135M's weights, with a sliding window of 128 tokens
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
VIT = "google/vit-base-patch16-224"
DETR = "facebook/detr-resnet-50"
WHISPER = "openai/whisper-tiny"
TRANSLATOR = str(CONVERTED / "translator")  # it is trained once, with the preset "tiny"
MORE_FAMILIES = MPNET, MODERNBERT, BART, BART_NLI, GEMMA, MISTRAL, SMOLVLM  # these have a table of their own

# A library's settings follow its name after hyphens. Its fastest setting counts.
TORCH = "transformers", "transformers-bf16"
CHANNELS_LAST = "transformers-channels_last", "transformers-channels_last-bf16"
CT2 = ("ctranslate2",)
CT2_BATCHES = "ctranslate2-32", "ctranslate2-64", "ctranslate2-128"  # sentences in a batch
ONNX = "onnxruntime", "openvino"
LLAMA_CPP = "llama.cpp", "llama.cpp-flash"
LLAMA_CPP_16_BIT = "llama.cpp-16bit", "llama.cpp-16bit-flash"  # SmolLM2 is published in bfloat16
TRAINING = "train", "classify", "lora"
GENERATING = "generate", "describe"


@dataclass(frozen=True)
class Case:
    title: str
    work: str  # which function runs it, in each library's module
    model: str
    inputs: str  # a method of `Inputs`
    peers: tuple[str, ...]
    weights: str = "float32"
    new_tokens: int = 0


class Padded(NamedTuple):
    ids: np.ndarray  # (N, T)
    mask: np.ndarray  # (N, T), true at real tokens
    labels: np.ndarray | None = None  # (N,), or (N, T) with -1 where there is no loss

    def sequences(self) -> list[list[int]]:
        return [ids[mask].tolist() for ids, mask in zip(self.ids, self.mask, strict=True)]


class Speech(NamedTuple):
    samples: np.ndarray
    features: np.ndarray  # (N, n_mels, n_frames). The other libraries get these for free, as one batch.


class Topics(NamedTuple):
    texts: list[str]
    labels: list[str]


class Runner(NamedTuple):
    step: Callable[[], Any]
    result: Callable[[], Any] | None = None  # what is checked, if that is not the step's own result


def _formats(name: str, *fields: str, new_tokens: int = 0, **peers: tuple[str, ...]) -> dict[str, Case]:
    """One case for each format of weights."""
    return {f"{name}_{x}".removesuffix("_float32"): Case(*fields, peers[x], x, new_tokens) for x in peers}


CASES = {
    "tune_gpt2": Case("distilgpt2, all weights, 4x128 tokens", "train", GPT2, "texts", TORCH),
    "tune_bert": Case("MiniLM classifier, 32 sentences", "classify", MINILM, "labelled", TORCH),
    **_formats("lora", "SmolLM2-135M, LoRA, 4x128 tokens", "lora", SMOLLM, "texts", bfloat16=TORCH, int8=TORCH),
    "chats": Case("SmolLM2-135M, LoRA, 16 chats with one system prompt", "lora", SMOLLM, "chats", TORCH, "bfloat16"),
    **_formats(
        "embed",
        *("MiniLM embeds 512 sentences", "embed", MINILM, "sentences"),
        float32=(*TORCH, *CT2, *ONNX, "openvino-bf16"),
        int8=CT2 + ONNX,
    ),
    "mpnet": Case("all-mpnet-base-v2 embeds 512 sentences", "embed", MPNET, "sentences", TORCH),
    "modernbert": Case("ModernBERT-base embeds 512 sentences", "embed", MODERNBERT, "sentences", TORCH),
    "modernbert_long": Case("ModernBERT-base embeds 4,096 tokens", "embed", MODERNBERT, "document", TORCH),
    "zero_shot": Case("bart-large-mnli, 16 sentences and 4 labels", "zero_shot", BART_NLI, "topics", TORCH),
    "decode_gpt2": Case("distilgpt2 generates 64 tokens", "generate", GPT2, "short_prompt", TORCH + CT2, new_tokens=64),
    **_formats(
        "decode",
        *("SmolLM2-135M generates 64 tokens", "generate", SMOLLM, "short_prompt"),
        new_tokens=64,
        float32=LLAMA_CPP_16_BIT,
        bfloat16=TORCH + CT2 + LLAMA_CPP + LLAMA_CPP_16_BIT,
        int8=CT2 + LLAMA_CPP,
        int4=LLAMA_CPP,
    ),
    **_formats(
        "prefill",
        *("SmolLM2-135M prefills 512 tokens", "generate", SMOLLM, "long_prompt"),
        new_tokens=1,
        bfloat16=TORCH + CT2 + LLAMA_CPP + LLAMA_CPP_16_BIT,
        int8=CT2 + LLAMA_CPP,
    ),
    "gemma": Case("Gemma 3 270M generates 64 tokens", "generate", GEMMA, "short_prompt", TORCH, "bfloat16", 64),
    "gemma_prefill": Case(
        "Gemma 3 270M prefills 2,048 tokens", "generate", GEMMA, "longer_prompt", TORCH, "bfloat16", 1
    ),
    "mistral": Case("A 135M Mistral, 512 + 64 tokens", "generate", MISTRAL, "long_prompt", TORCH, "bfloat16", 64),
    **_formats(
        "bart",
        *("bart-large-cnn summarises 512 tokens", "summarise", BART, "article"),
        float32=TORCH,
        bfloat16=TORCH,
    ),
    **_formats(
        "t5",
        *("t5-small translates 32 sentences, beam size 4", "translate", T5, "sources"),
        new_tokens=64,
        float32=TORCH + CT2,
        int8=CT2,
    ),
    "beam": Case("A tiny translator on 1,000 lines, beam size 5", "translate_lines", TRANSLATOR, "lines", CT2_BATCHES),
    "smolvlm": Case(
        "SmolVLM-256M describes an image in 64 tokens", "describe", SMOLVLM, "scene", TORCH, "bfloat16", 64
    ),
    "vit": Case("ViT-Base classifies four images", "label_images", VIT, "images", TORCH),
    "detr": Case("DETR, one 800x1,066 image", "detect", DETR, "photograph", TORCH + CHANNELS_LAST),
    **_formats(
        "whisper",
        *("whisper-tiny transcribes two minutes", "transcribe", WHISPER, "speech"),
        float32=TORCH + CT2,
        int8=CT2,
    ),
}
