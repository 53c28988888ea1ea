"""Converts a `Transformer` with ReLU and sinusoidal positions to the format of CTranslate2."""

from typing import Any

import numpy as np

import fastseq
from fastseq.layers.positions import sinusoids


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
