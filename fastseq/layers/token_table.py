"""One matrix as a model's embedding and its output layer, with one gradient for all its uses."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, Saved
from fastseq.backends.devices import array_module, on_device_of
from fastseq.backends.quantized import Quantized
from fastseq.layers.affine import ProductLayer
from fastseq.layers.base import Layer, as_rows, as_weight, list_entry
from fastseq.layers.embedding import Bags
from fastseq.layers.over_time import for_rows
from fastseq.layers.protocol import clock
from fastseq.layers.protocol.calling import fusable, is_stock, run
from fastseq.layers.protocol.modes import saves_for_backward
from fastseq.layers.sequences import Sequences
from fastseq.optim.frozen import is_frozen
from fastseq.optim.sparse import opened


class Lookup(NamedTuple):
    bags: Bags
    shape: tuple[int, ...]  # of the result


class TokenTable(Layer):
    """An embedding W (V, D) whose rows are multiplied by `scale`. b (V,) is the bias of a `TiedOutput` over it."""

    uses_cache = True
    _takes_ids = True
    _output_wrote_at = 0  # when a TiedOutput last wrote the gradient, which a lookup of the same pass then adds to
    W = list_entry("params", 0)

    def __init__(self, W: Array, b: Array | None = None, scale: float = 1.0) -> None:
        checks.weight("W", W)
        super().__init__(W=W, b=b)
        self.scale = checks.number("scale", scale)

    def _check_weights(self) -> list[Array]:
        W = as_weight("W", self._own_params[0], ("V", "D"))
        return [W, *(as_weight("b", b, (len(W),), W) for b in self._own_params[1:2])]

    def _look_up(self, ids: ArrayLike, user: Layer) -> Array:
        W = self._weights()[0]
        ids = checks.host_ids("ids", ids, len(W))
        scales = array_module(W).full((ids.size, 1), checks.number("scale", self.scale), W.dtype)
        bags = Bags(backend_for(W), W, on_device_of(W, ids.reshape(-1, 1)), scales)
        shape = *ids.shape, W.shape[1]
        user._keep(Lookup(bags, shape))
        if type(W) is Quantized:
            return W[ids] * np.float32(self.scale)
        return bags.backend.bag_sums(W, bags.ids, scales).reshape(shape)

    def _scatter(self, last: Lookup, dout: ArrayLike, accumulate: bool) -> None:
        bags = last.bags
        dout = checks.floats("dout", dout, last.shape, bags.W)
        dW, db = self._gradients(self._weights(), 2)
        if dW is not None and bags.weights is not None:
            bags.backend.bag_scatter(bags.ids, bags.weights, as_rows(dout), dW, accumulate)
        if db is not None and not accumulate:
            db.fill(0)

    @fusable
    def forward(self, ids: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """ids of any shape, from 0 to V - 1 -> (..., D): scale * W[ids]"""
        return self._look_up(ids, self)

    @fusable
    def backward(self, dout: ArrayLike) -> None:
        self._scatter(self._recall(), dout, accumulate=self._output_wrote_at > self.ran_at)


class TiedOutput(ProductLayer):
    """x W^T + b, with a table's W (V, D), and its b if it is a `TokenTable`. Backward overwrites the table's grads."""

    def __init__(self, table: Any) -> None:
        super().__init__()
        checks.layer("table", table)
        self.table = table

    def _shared(self) -> list[Array]:
        if isinstance(self.table, TokenTable):
            return self.table._weights()
        if not getattr(self.table, "params", None):
            raise TypeError(f"table must have a matrix to share, but this {type(self.table).__name__} has no params")
        return [as_weight("the table's first weight", self.table.params[0], ("V", "D"))]

    def _weights(self) -> list[Array]:
        W, *bias = self._shared()
        return [W.T, *bias]

    def _gradients(self, own_weights: list[Array], count: int = 0) -> list[Any]:
        grads = [None if is_frozen(grad) else opened(grad) for grad in self.table.grads]
        for i, weight in enumerate(own_weights):
            if grads[i] is not None:
                checks.target(f"grads[{i}]", grads[i], weight.shape[::-1], weight)
        for unused in grads[len(own_weights) :]:
            if unused is not None:
                unused.fill(0)  # for the lookups to add to
        if isinstance(self.table, TokenTable):
            self.table._output_wrote_at = clock.tick()
        dW = None if grads[0] is None else grads[0].T
        return [dW, grads[1] if len(own_weights) > 1 else None]


class Call(NamedTuple):
    ids: Array
    seq: Sequences | None
    random_state: Saved


class TiedLookup(Layer):
    """One more use of a table as an embedding. Its backward adds to the table's grads, so a `TiedOutput`'s comes first.

    Each use has one of these. A table that is no stock `TokenTable` remembers only one forward, so that is run again.
    """

    uses_cache = True
    _takes_ids = True

    def __init__(self, table: Any) -> None:
        super().__init__()
        checks.layer("table", table)
        self.table = table

    def forward(self, ids: ArrayLike, train_flg: bool = True, *, seq: Sequences | None = None) -> Array:
        """ids -> what the table gives for them"""
        if is_stock(self.table, TokenTable):
            return self.table._look_up(ids, self)
        self._saved_call = self.table if seq is None else for_rows(self.table, train_flg)
        self._train_flg = train_flg
        call = Call(checks.integers("ids", ids).copy(), seq, np.random.get_state() if saves_for_backward() else None)
        out = run(self._saved_call, call.ids, seq, train_flg)
        self._keep(call)
        return out

    def backward(self, dout: ArrayLike) -> None:
        last = self._recall()
        if isinstance(last, Lookup):
            self.table._scatter(last, dout, accumulate=True)
            return
        earlier = [None if is_frozen(grad) else grad.copy() for grad in self.table.grads]
        now = np.random.get_state()
        np.random.set_state(last.random_state)  # so that any dropout falls as it did
        try:
            run(self._saved_call, last.ids, last.seq, self._train_flg)
        finally:
            np.random.set_state(now)
        self._saved_call.backward(dout)
        for grad, before in zip(self.table.grads, earlier, strict=True):
            if before is not None:
                grad += before
