"""Beam search over Multi30k's test set, in fastseq and in CTranslate2 in float32 on the same weights.

    python -m benchmarks.beam_search FOLDER [SOURCES REFERENCES]    # of a translator with ReLU, as the presets give

Each runs in a process of its own, on as many threads as fastseq, in turns. CTranslate2 gets the best of several batch
sizes. The two stop a search by different rules, so their translations differ a little, and both scores are printed.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import fastseq
from fastseq import datasets
from fastseq.layers.positions import sinusoids

BEAM, ROUNDS, BATCH_SIZES = 5, 2, (16, 32, 64)


def convert(translator: fastseq.Translator, folder: str) -> None:
    from ctranslate2.specs import TransformerSpec

    def set_linear(spec: Any, W: np.ndarray, b: np.ndarray | None) -> None:
        spec.weight = np.ascontiguousarray(W.T)
        if b is not None:
            spec.bias = b

    def set_norm(spec: Any, norm: fastseq.LayerNorm) -> None:
        spec.gamma, spec.beta = norm.params

    model, table = translator.model, translator.model.params[0]
    depths, D = (len(model.encoder.blocks), len(model.decoder.blocks)), table.shape[1]
    pre_norm = model.encoder.final_norm is not None
    spec = TransformerSpec.from_config(depths, model.encoder.blocks[0].attention.n_heads, pre_norm=pre_norm)
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = spec.decoder.projection.weight = table
    for side, stack in (spec.encoder, model.encoder), (spec.decoder, model.decoder):
        side.position_encodings.encodings = sinusoids(0, 1024, D).astype(np.float32)
        if pre_norm:
            set_norm(side.layer_norm, stack.final_norm)
        for layer, block in zip(side.layer, stack.blocks, strict=True):
            W, b, *output = block.attention.params
            linears = [(W, b), output]
            targets, normed = [*layer.self_attention.linear], [layer.self_attention, layer.ffn]
            if side is spec.decoder:
                W, b, *output = block.cross_attention.params
                linears += [(W[:, :D], b[:D]), (W[:, D:], b[D:]), output]
                targets += layer.attention.linear
                normed.insert(1, layer.attention)
            linears += [block.feed_forward.params[:2], block.feed_forward.params[2:]]
            for target, linear in zip([*targets, layer.ffn.linear_0, layer.ffn.linear_1], linears, strict=True):
                set_linear(target, *linear)
            for target, norm in zip(normed, block.norms, strict=True):
                set_norm(target.layer_norm, norm)
    words, config = [str(i) for i in range(len(table))], spec.config
    spec.register_source_vocabulary(words)
    spec.register_target_vocabulary(words)
    config.bos_token = config.decoder_start_token = config.unk_token = str(translator.tokenizer.start_id)
    config.eos_token, config.layer_norm_epsilon = str(translator.tokenizer.end_id), 1e-5
    spec.validate()
    spec.optimize()
    spec.save(folder)


def translating(folder: str, converted: str, batch_size: int) -> Callable[[list[str]], list[str]]:
    """A batch size of 0 stands for fastseq."""
    translator = fastseq.Translator.load(folder)
    if batch_size == 0:
        return lambda lines: translator.translate(lines, BEAM)
    import ctranslate2

    other = ctranslate2.Translator(converted, compute_type="float32", intra_threads=fastseq.get_num_threads())
    tokenizer = translator.tokenizer

    def translate(lines: list[str]) -> list[str]:
        sources = [list(map(str, [*ids, tokenizer.end_id])) for ids in tokenizer.encode_batch(lines)]
        results = other.translate_batch(sources, beam_size=BEAM, max_batch_size=batch_size)
        return [tokenizer.decode(list(map(int, result.hypotheses[0]))).strip() for result in results]

    return translate


def measure(folder: str, converted: str, batch_size: str, *files: str) -> None:
    sources, references = fastseq.read_parallel(*files or datasets.multi30k("test"))
    translate = translating(folder, converted, int(batch_size))
    started = time.perf_counter()
    lines = translate(sources)
    print(json.dumps([time.perf_counter() - started, fastseq.bleu(lines, references).score]))


def main(folder: str, *files: str) -> None:
    results: dict[str, list[list[float]]] = {"fastseq": [], "CTranslate2": []}
    worker = [sys.executable, "-m", __spec__.name, "--measure"]
    with tempfile.TemporaryDirectory() as converted:
        convert(fastseq.Translator.load(folder), converted)
        for batch_size in (0, *BATCH_SIZES) * ROUNDS:
            output = subprocess.check_output([*worker, folder, converted, str(batch_size), *files])
            results["CTranslate2" if batch_size else "fastseq"].append(json.loads(output))
    for library, runs in results.items():
        print("{:12} {:5.2f} s, BLEU {:.2f}".format(library, *min(runs)))


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["--measure"] else main(*sys.argv[1:])
