"""Generation on llama.cpp, through its C interface, so that no Python sampling code is timed."""

import json
from pathlib import Path

import llama_cpp
import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.checkpoints.cases import CONVERTED, Runner
from benchmarks.checkpoints.job import CheckpointJob

FORMATS = {"float32": "F32", "int8": "Q8_0", "int4": "Q4_0"}


def _path(job: CheckpointJob, kind: str = "") -> Path:
    kind = kind or ("BF16" if job.has("16bit") else FORMATS[job.case.weights])
    return CONVERTED / f"{Path(job.case.model).name}.{kind}.gguf"


def _write_float32(model: str, path: Path) -> None:
    """Writes a Llama's weights, without a vocabulary."""
    import gguf
    from safetensors.torch import load_file

    config = json.loads(Path(hf_hub_download(model, "config.json")).read_bytes())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(hf_hub_download(model, "model.safetensors")).items():
        W = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:  # its RoPE pairs neighbouring features, not the halves of a head
            W = W.reshape(-1, 2, half, W.shape[1]).swapaxes(1, 2).reshape(W.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), W)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(job: CheckpointJob) -> None:
    whole = _path(job, "F32")
    path = _path(job)
    if not whole.exists():
        CONVERTED.mkdir(parents=True, exist_ok=True)
        _write_float32(job.case.model, whole)
    if not path.exists():
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{path.suffixes[-2][1:]}")
        if llama_cpp.llama_model_quantize(bytes(whole), bytes(path), options):
            raise RuntimeError(f"llama.cpp could not write {path}")


def generate(job: CheckpointJob) -> Runner:
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(bytes(_path(job)), llama_cpp.llama_model_default_params())
    vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = len(job.inputs) + job.case.new_tokens
    options.n_threads = job.threads
    options.n_threads_batch = job.threads
    options.flash_attn_type = int(job.has("flash"))
    context = llama_cpp.llama_init_from_model(model, options)

    def next_token(ids: list[int]) -> int:
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError("llama.cpp could not decode")
        return int(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), [vocab_size]).argmax())

    def step() -> list[int]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        tokens = [next_token(job.inputs)]
        while len(tokens) < job.case.new_tokens:
            tokens.append(next_token(tokens[-1:]))
        return tokens

    return Runner(step)
