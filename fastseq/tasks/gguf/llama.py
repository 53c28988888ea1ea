"""Writes a `Llama` and its tokenizer as one GGUF file, a tensor at a time."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.chats import ChatTokenizer
from fastseq.extras import require
from fastseq.files import replacing
from fastseq.io.checkpoint import Checkpoint
from fastseq.io.parsing import Json
from fastseq.models.bases.rope_scaling import rope_frequencies
from fastseq.models.bases.saving import checked_views
from fastseq.models.llama import Llama, LlamaConfig
from fastseq.models.registry import family_of
from fastseq.tasks.gguf.vocabulary import add_vocabulary, pre_tokenizer_name
from fastseq.tasks.language.generator import TextGenerator
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.weights.comparing import saved_weights

if TYPE_CHECKING:
    from gguf import GGUFWriter

# There is no bfloat16, because its steps are larger than most of the changes that a merged adapter makes.
GgufWeights = Literal["float32", "float16", "int8", "int4"]
TENSOR_TYPES: dict[GgufWeights, str] = {"float32": "F32", "float16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
BLOCK = 32  # the weights of a row that share a scale, in Q8_0 and Q4_0
SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
SAMPLING_KEYS |= {"repetition_penalty": "penalty_repeat"}


def export_gguf(checkpoint: Checkpoint, out: Path, weights: GgufWeights) -> None:
    """The checkpoint must open in float32, so that any adapter is merged."""
    lib = require("gguf")
    if out.exists():
        raise FileExistsError(f"{out} already exists; delete it, or choose another name")
    if (family := family_of(checkpoint)) is not Llama:
        raise ValueError(
            f"GGUF export is for Llama, Mistral, Qwen and SmolLM, but {checkpoint.name} is a {family.__name__}"
        )
    pre_tokenizer_name(Tokenizer.from_pretrained(checkpoint._files))  # refuse before the weights are read
    generator = TextGenerator.load(checkpoint)
    config: LlamaConfig = generator.model.config
    if config.activation != "swish":
        raise ValueError(f"llama.cpp runs a Llama only with the activation 'swish', not {config.activation!r}")
    if config.window is not None and config.window < config.max_len:
        raise ValueError(
            f"llama.cpp would ignore this {config.model_type}'s sliding window of {config.window:,} tokens"
        )
    tensors = _tensors(generator.model)
    types = {name: lib.GGMLQuantizationType[_tensor_type(name, x, weights)] for name, x in tensors.items()}
    generation = generator._generation()
    for option in "no_repeat_ngram_size", "skip_ids":
        if generation.get(option):
            raise ValueError(f"the model generates with {option}, which GGUF lacks; see its generation_config.json")
    end_ids = ChatTokenizer(generator.tokenizer, generation["end_id"]).end_ids

    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as file, closing(lib.GGUFWriter(file.name, _architecture(config))) as writer:
        writer.add_name(out.stem)
        writer.add_file_type(
            lib.LlamaFileType["ALL_F32" if weights == "float32" else f"MOSTLY_{TENSOR_TYPES[weights]}"]
        )
        writer.add_quantization_version(lib.GGML_QUANT_VERSION)
        _add_settings(writer, config, generation)
        add_vocabulary(writer, generator.tokenizer, config.vocab_size, end_ids)
        for name, tensor in tensors.items():
            block, block_bytes = lib.GGML_QUANT_SIZES[types[name]]
            writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.size // block * block_bytes, types[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in tensors.items():
            values = np.ascontiguousarray(_with_adjacent_pairs(name, tensor, config))
            if types[name].name != "F32" and not np.abs(values).max() <= np.finfo(np.float16).max:
                raise ValueError(f"{name} has weights that are too large for {weights}; export in float32")
            writer.write_tensor_data(lib.quantize(values, types[name]))


def _architecture(config: LlamaConfig) -> str:
    return "llama" if config.model_type == "mistral" else config.model_type


def _tensors(model: Llama) -> dict[str, Array]:
    """Returns views of the weights under GGUF's names. A matrix is (outputs, inputs), as in transformers."""
    lib = require("gguf")
    config = model.config
    names = lib.get_tensor_name_map(lib.MODEL_ARCH[_architecture(config).upper()], config.n_layers)
    views = checked_views(model, saved_weights(model))
    tensors = {names.get_name(name, try_suffixes=(".weight", ".bias")): view for name, view in views.items()}
    if config.model_type == "qwen3" and config.attention_bias:
        raise ValueError("llama.cpp does not run a Qwen3 whose attention has biases")
    if config.rope_scaling and config.rope_scaling["rope_type"] != "linear":
        if _architecture(config) != "llama":
            raise ValueError(f"llama.cpp does not run a {config.model_type} with this rope_scaling")
        width = config.head_width or 0
        plain = rope_frequencies(width, config.rope_base, None)
        slowdowns = plain / rope_frequencies(width, config.rope_base, config.rope_scaling)
        tensors["rope_freqs.weight"] = slowdowns.astype(np.float32)
    return tensors


def _tensor_type(name: str, tensor: Array, weights: GgufWeights) -> str:
    """As in fastseq's own int4, the embedding and the output layer keep 8 bits."""
    if tensor.ndim == 1:
        return "F32"
    if weights in ("int8", "int4") and tensor.shape[1] % BLOCK:
        return "F16"
    if weights == "int4" and name in ("token_embd.weight", "output.weight"):
        return "Q8_0"
    return TENSOR_TYPES[weights]


def _with_adjacent_pairs(name: str, tensor: Array, config: LlamaConfig) -> Array:
    """Our RoPE pairs each element of a head's first half with one of its second. llama.cpp's Llama pairs neighbours."""
    if _architecture(config) != "llama" or not (".attn_q." in name or ".attn_k." in name):
        return tensor
    halves = tensor.reshape(-1, 2, (config.head_width or 0) // 2, *tensor.shape[1:])  # (heads, 2, width / 2, ...)
    return halves.swapaxes(1, 2).reshape(tensor.shape)


def _add_settings(writer: "GGUFWriter", config: LlamaConfig, generation: Json) -> None:
    assert config.n_kv_heads and config.head_width
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_len)
    writer.add_embedding_length(config.d_model)
    writer.add_block_count(config.n_layers)
    writer.add_feed_forward_length(config.d_ff)
    writer.add_head_count(config.n_heads)
    writer.add_head_count_kv(config.n_kv_heads)
    writer.add_key_length(config.head_width)
    writer.add_value_length(config.head_width)
    writer.add_rope_dimension_count(config.head_width)
    writer.add_rope_freq_base(config.rope_base)
    writer.add_layer_norm_rms_eps(config.eps)
    if config.rope_scaling and config.rope_scaling["rope_type"] == "linear":
        writer.add_rope_scaling_type(require("gguf").RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_scaling["factor"])
    for option, key in SAMPLING_KEYS.items():
        if option in generation:
            getattr(writer, f"add_sampling_{key}")(generation[option])
