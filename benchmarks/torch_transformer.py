"""A Transformer assembled from PyTorch's layers, with its weights in the order and layout of `fastseq.Transformer`."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

ACTIVATIONS = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "swish": functional.silu,
}


class TorchTransformer(nn.Module):
    def __init__(
        self,
        vocab_size: int,
        tgt_vocab_size: int | None = None,
        *,
        d_model: int,
        n_heads: int,
        n_layers: int,
        d_ff: int,
        dropout: float,
        label_smoothing: float = 0.1,
        activation: str = "relu",
        pre_norm: bool = False,
    ) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(size, d_model) for size in (vocab_size, tgt_vocab_size) if size)
        options = d_model, n_heads, d_ff, dropout, ACTIVATIONS[activation]
        self.encoder, self.decoder = (
            nn.ModuleList(kind(*options, batch_first=True, norm_first=pre_norm) for _ in range(n_layers))
            for kind in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
        )
        for block in *self.encoder, *self.decoder:  # the paper has dropout on each branch's result alone
            block.dropout = nn.Identity()
            for attention in self._attentions(block):
                attention.dropout = 0.0
        self.final_norms = nn.ModuleList(nn.LayerNorm(d_model) if pre_norm else nn.Identity() for _ in range(2))
        self.dropout, self.label_smoothing = nn.Dropout(dropout), label_smoothing
        angles = torch.arange(1024.0)[:, None] * 10000 ** -(torch.arange(0.0, d_model, 2) / d_model)
        self.positions = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)

    def _attentions(self, block: nn.Module) -> list[nn.MultiheadAttention]:
        return [part for part in block.children() if isinstance(part, nn.MultiheadAttention)]

    def _in_order(self) -> list[tuple[nn.Parameter, bool]]:
        """Each parameter, and whether fastseq has it transposed."""
        params = []
        for stack, final_norm in zip((self.encoder, self.decoder), self.final_norms, strict=True):
            for block in stack:
                links = [list(attention.parameters()) for attention in self._attentions(block)]
                links.append([*block.linear1.parameters(), *block.linear2.parameters()])
                for number, link in enumerate(links, 1):
                    params += [*link, *getattr(block, f"norm{number}").parameters()]
            params += final_norm.parameters()
        return [(table.weight, False) for table in self.tables] + [(param, param.ndim == 2) for param in params]

    def take(self, values: Sequence[np.ndarray]) -> None:
        for (param, transposed), value in zip(self._in_order(), values, strict=True):
            param.data.copy_(torch.tensor(value.T if transposed else value))

    def gradients(self) -> list[np.ndarray]:
        return [(param.grad.T if transposed else param.grad).numpy() for param, transposed in self._in_order()]

    def _embedded(self, table: nn.Embedding, ids: torch.Tensor) -> torch.Tensor:
        return self.dropout(table(ids.clamp(min=0)) * math.sqrt(table.embedding_dim) + self.positions[: ids.shape[1]])

    def scores(self, xs: torch.Tensor, ts: torch.Tensor) -> torch.Tensor:
        """Both are padded at their ends with -1."""
        memory, hs = self._embedded(self.tables[0], xs), self._embedded(self.tables[-1], ts)
        for block in self.encoder:
            memory = block(memory, src_key_padding_mask=xs < 0)
        memory = self.final_norms[0](memory)
        future = nn.Transformer.generate_square_subsequent_mask(ts.shape[1], ts.device)
        for block in self.decoder:
            hs = block(hs, memory, future, memory_key_padding_mask=xs < 0, tgt_is_causal=True)
        return functional.linear(self.final_norms[1](hs), self.tables[-1].weight)

    def forward(self, xs: torch.Tensor, ts: torch.Tensor) -> torch.Tensor:
        scores, labels = self.scores(xs, ts[:, :-1]).flatten(0, 1), ts[:, 1:].flatten()
        return functional.cross_entropy(scores, labels, ignore_index=-1, label_smoothing=self.label_smoothing)
