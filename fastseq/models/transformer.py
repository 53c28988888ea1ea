"""The encoder-decoder of "Attention Is All You Need" (Vaswani et al., 2017)."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.backends.devices import to_cpu
from fastseq.decoding.search import fixed_length_greedy
from fastseq.layers.blocks import DecoderStack, EncoderStack
from fastseq.layers.key_value_cache import KeyValueCache
from fastseq.layers.multi_head_attention import Scope
from fastseq.layers.packing import Packing
from fastseq.layers.positions import SinusoidalPositions
from fastseq.layers.token_table import TokenTable
from fastseq.models import parts
from fastseq.models.book.decoders import Generated
from fastseq.models.inputs import Input, RowDropout, unpacked
from fastseq.models.stack_model import StackModel


class Transformer(StackModel):
    """From source ids xs (N, S) to target ids ts (N, T). The defaults are the paper's base model.

    With one vocabulary, one matrix is both embeddings and the output layer; with `tgt_vocab_size`, the source has its
    own. `pad_id` is taken out of a sentence wherever it stands, so padding costs no work and has no effect.
    """

    def __init__(
        self,
        vocab_size: int,
        tgt_vocab_size: int | None = None,
        *,
        d_model: int = 512,
        n_heads: int = 8,
        n_layers: int = 6,
        d_ff: int = 2048,
        dropout: float = 0.1,
        label_smoothing: float = 0.1,
        activation: Activation = "relu",
        pre_norm: bool = False,
        pad_id: int = -1,
        n_decoder_layers: int | None = None,
        attention_dropout: float = 0.0,
    ) -> None:
        sizes = {"vocab_size": vocab_size} | ({} if tgt_vocab_size is None else {"tgt_vocab_size": tgt_vocab_size})
        n_decoder_layers = n_layers if n_decoder_layers is None else n_decoder_layers
        parts.check_sizes(**sizes, d_model=d_model, n_layers=n_layers, n_decoder_layers=n_decoder_layers)
        self.pad_id = checks.whole_number("pad_id", pad_id)
        self.label_smoothing = checks.number("label_smoothing", label_smoothing, 0, 1)

        options = {
            "dropout": dropout,
            "attention_dropout": attention_dropout,
            "activation": activation,
            "pre_norm": pre_norm,
        }
        tables = [TokenTable(parts.normal(size, d_model, math.sqrt(d_model))) for size in sizes.values()]
        self.encoder = EncoderStack.create(n_layers, d_model, n_heads, d_ff, **options)
        self.decoder = DecoderStack.create(n_decoder_layers, d_model, n_heads, d_ff, **options)
        self._source, self._target = (
            Input(table, math.sqrt(d_model), SinusoidalPositions(), RowDropout(dropout))
            for table in (tables[0], tables[-1])
        )
        self.params, self.grads = parts.joined(*tables, self.encoder, self.decoder)

    def _sources(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> tuple[Array, Packing]:
        xs = to_cpu(checks.integers("xs", xs, ("N", "S")))
        real = (xs != self.pad_id) & (np.arange(xs.shape[1]) < Packing.of(xs.shape, lengths).lengths[:, None])
        return self._source.checked("xs", xs[real], self.pad_id), Packing(real.sum(axis=1), xs.shape[1])

    def _encode(self, ids: Array, packing: Packing, training: bool) -> Array:
        self._pending = None
        x = self._source.forward(ids, packing.positions, training)
        return self.encoder._forward(x, Scope(packing, packing), None, training)

    def _decode(self, sources: tuple[Array, Packing], ids: Array, packing: Packing, training: bool) -> Array:
        cross = Scope(packing, sources[1], self._encode(*sources, training))
        x = self._target.forward(ids, packing.positions, training)
        return self.decoder._forward(x, Scope(packing, packing), cross, training)

    def _targets(self, ts: ArrayLike, batch: int) -> tuple[Array, Array]:
        """-> the ids, and where they are real. The first column is the start id, even if that is also `pad_id`."""
        ts = to_cpu(checks.integers("ts", ts, (batch, "T")))
        real = ts != self.pad_id
        real[:, :1] = True if 0 <= self.pad_id < len(self._target.table.W) else real.any(axis=1, keepdims=True)
        self._target.checked("ts", ts[real], self.pad_id)
        return ts.astype(np.int64), real

    def forward(self, xs: ArrayLike, ts: ArrayLike, train_flg: bool = True) -> np.float64:
        """The mean loss of the target tokens. Each row of ts begins with the start id, which is not scored."""
        sources = self._sources(xs)
        ts, real = self._targets(ts, sources[1].shape[0])
        if ts.shape[1] < 2:
            raise ValueError(f"ts has shape {ts.shape}, but each target needs the start id and one more at least")
        smoothing = checks.number("label_smoothing", self.label_smoothing, 0, 1)
        fed = real & (real.cumsum(axis=1) < real.sum(axis=1, keepdims=True))  # all but the last
        hs = self._decode(sources, ts[fed], Packing(fed.sum(axis=1), ts.shape[1] - 1), bool(train_flg))
        loss = self._target.table.loss(hs, ts[:, 1:][real[:, 1:]], smoothing)
        self._pending = "forward"
        return loss

    def backward(self, dout: float = 1) -> None:
        self._require("forward")
        dx, dmemory = self.decoder._backward(self._target.table.loss_backward(checks.number("dout", dout)))
        assert dmemory is not None
        self._target.backward(dx, accumulate=True)
        self._source.backward(self.encoder._backward(dmemory)[0], accumulate=self._source.table is self._target.table)

    def predict(self, xs: ArrayLike, ts: ArrayLike) -> Array:
        """The scores (N, T, V) of the token that follows each of ts, without dropout. Padding gets zeros."""
        sources = self._sources(xs)
        ts, real = self._targets(ts, sources[1].shape[0])
        hs = self._decode(sources, ts[real], Packing(real.sum(axis=1), ts.shape[1]), False)
        return unpacked(self._target.table.scores(hs), real)

    def start_decoding(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> "CachedDecoding":
        """Encodes the sources, for `greedy_search` and `beam_search`."""
        ids, packing = self._sources(xs, lengths)
        return CachedDecoding(self, self._encode(ids, packing, False), packing)

    def generate_batch(self, xs: ArrayLike, start_id: ArrayLike, sample_size: int) -> Array:
        """The likeliest id at each of `sample_size` steps, as an array (N, sample_size)."""
        xs = checks.array("xs", xs)
        return fixed_length_greedy(self.start_decoding(xs), len(xs), start_id, sample_size)

    def generate(self, xs: ArrayLike, start_id: ArrayLike, sample_size: int) -> Generated:
        """`generate_batch` as a list for one source, or a list of them for several."""
        ids = self.generate_batch(xs, start_id, sample_size)
        return (ids[0] if len(ids) == 1 else ids).tolist()

    def __repr__(self) -> str:
        return self._describe(self.encoder, self.decoder)


class CachedDecoding:
    """One token at a time for each of some rows. Rows of one source share its keys and values."""

    def __init__(self, model: Transformer, memory: Array, sources: Packing) -> None:
        steps = np.arange(sources.lengths.max(initial=0))
        places = np.where(steps < sources.lengths[:, None], sources.offsets[:-1, None] + steps, -1)
        self._model, self._memory = model, memory
        self._own, self._of_memory = KeyValueCache.empty(len(places)), KeyValueCache(places)

    def step(self, ids: ArrayLike) -> Array:
        return self._model._target.table.scores(self._step_to_output(ids)[0])

    def _step_to_output(self, ids: ArrayLike) -> tuple[Array, Array]:
        model, (rows, position) = self._model, self._own.places.shape
        ids = model._target.checked("ids", to_cpu(checks.integers("ids", ids, (rows,))), model.pad_id)
        alone, model._pending = Packing.of((rows, 1)), None
        self._own.add_steps(1)
        scopes = Scope(alone, alone, cache=self._own), Scope(alone, alone, self._memory, cache=self._of_memory)
        x = model._target.forward(ids, np.full(rows, position), False)
        return model.decoder._forward(x, *scopes, False), model._target.table._weights()[0].T

    def select(self, rows: ArrayLike) -> None:
        rows = checks.row_choice(rows, len(self._own.places))
        self._own.select(rows)
        self._of_memory.select(rows)
