"""One embedding matrix as both a model's input and its output layer, with one gradient for all its uses."""

from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, on_device_of
from fastseq.layers.affine import Linear
from fastseq.layers.base import Layer
from fastseq.layers.declarations import fuses
from fastseq.layers.helpers import as_rows, list_entry
from fastseq.layers.reuse import Reuse
from fastseq.layers.sequences import Sequences
from fastseq.layers.tree import AnyLayer
from fastseq.layers.weight_lists import tick, weights_of
from fastseq.optim.frozen import is_frozen
from fastseq.optim.sparse import opened


class Lookup(NamedTuple):
    ids: Array  # (R, 1)
    scales: Array  # (R, 1)
    shape: tuple[int, ...]  # of the result


class TokenTable(Layer):
    """A token embedding whose matrix can be tied to the output layer.

    ::

        y = scale * W[ids]

    Parameters
    ----------
    W : array of shape (V, D)
        The embedding matrix, with a vector for each token.
    b : array of shape (V,), optional
        The bias of a `TiedOutput` that shares this matrix. The lookup does not use it.
    scale : float, default 1.0
        The factor for the vectors that are looked up. It does not apply to a `TiedOutput`.

    See Also
    --------
    TiedOutput : Use the same matrix as the output layer.
    TiedLookup : Use it as the embedding in several places.
    TimeEmbedding : The book's embedding layer.
    """

    uses_cache = True
    takes_ids = True
    tokenwise = True
    fuses = frozenset({"accumulate"})
    _reads_compressed = True
    _output_wrote_at = 0  # when a `TiedOutput` last wrote the gradient, which a lookup in the same pass then adds to
    W = list_entry("params", 0)

    def __init__(self, W: Array, b: Array | None = None, scale: float = 1.0) -> None:
        checks.weight("W", W, ("V", "D"))
        if b is not None:
            checks.weight("b", b, (len(W),), W)
        super().__init__(W=W, b=b)
        self.scale = checks.number("scale", scale)

    def forward(self, ids: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Return the scaled vectors (..., D) of `ids`, which may have any shape.

        Each id must be from 0 to V - 1. `seq` has no effect.
        """
        W = self._weights()[0]
        ids = checks.host_ids("ids", ids, len(W))
        scales = array_module(W).full((ids.size, 1), checks.number("scale", self.scale), W.dtype)
        last = Lookup(on_device_of(W, ids.reshape(-1, 1)), scales, (*ids.shape, W.shape[1]))
        self.save_for_backward(last)
        return backend_for(scales).bag_sums(W, last.ids, scales).reshape(last.shape)

    def backward(self, dout: ArrayLike, *, accumulate: bool = False) -> None:
        """Fill `grads`, and return None, since ids have no gradient.

        Parameters
        ----------
        dout : array of shape (..., D)
        accumulate : bool, default False
            If True, add to the existing gradient instead of overwriting it. That happens automatically if a
            `TiedOutput` has written the gradient since this layer's `forward`.
        """
        last: Lookup = self.saved_for_backward()
        dout = checks.floats("dout", dout, last.shape, last.scales)
        accumulate = accumulate or self._output_wrote_at > self.ran_at
        dW, db = self._gradients(2)
        if dW is not None:
            backend_for(dout).bag_scatter(last.ids, last.scales, as_rows(dout), dW, accumulate)
        if db is not None and not accumulate:
            db.fill(0)

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_output_wrote_at": 0}  # another process has another clock


class TiedOutput(Linear):
    """An output layer that shares its matrix with an embedding (weight tying).

    It maps hidden states (..., D) to logits (..., V)::

        y = x @ W.T + b

    The two layers also share one gradient. This layer's `backward` overwrites it. The `backward` of the `TokenTable`,
    or of each `TiedLookup`, runs later and adds to it.

    Parameters
    ----------
    table : Layer
        The embedding, whose first weight is `W` (V, D). If it is a `TokenTable` with a bias, that bias is `b`. Any
        other kind of embedding must do its lookups through a `TiedLookup`.

    Examples
    --------
    >>> table = fastseq.TokenTable(np.random.randn(10, 4).astype(np.float32))
    >>> model = fastseq.Sequential(table, fastseq.Tanh(), fastseq.TiedOutput(table))
    >>> model.forward(np.array([[1, 2, 3]])).shape
    (1, 3, 10)
    >>> len(model.params)
    1
    """

    shares_children = True
    _gathers_weights = True

    def __init__(self, table: AnyLayer) -> None:
        checks.layer("table", table)
        self.table: Any = table

    def _weights(self) -> list[Array]:
        if isinstance(self.table, TokenTable):
            W, *bias = self.table._weights()
            return [W.T, *bias]
        if not getattr(self.table, "params", None):
            raise TypeError(f"table must have a matrix to share, but this {type(self.table).__name__} has no params")
        return [checks.floats("the first weight of table", self.table.params[0], ("V", "D")).T]

    def _gradients(self, count: int) -> list[Any]:
        weights = weights_of(self.table)
        grads = [None if is_frozen(weight.grad) else opened(weight.grad) for weight in weights]
        awaits_backward = getattr(self.table, "_saved", None) is not None and not self.table._went_backward
        if awaits_backward and grads[0] is not None and not isinstance(self.table, TokenTable):
            kind = type(self.table).__name__
            raise RuntimeError(f"this {kind} would overwrite its TiedOutput's gradient; look ids up by a TiedLookup")
        used = 2 if isinstance(self.table, TokenTable) else 1
        for unused in grads[used:]:
            if unused is not None:
                unused.fill(0)  # for the lookups to add to
        for weight in weights:
            if isinstance(weight.owner, Layer):
                weight.owner._backward_at = tick()
        if isinstance(self.table, TokenTable):
            self.table._output_wrote_at = tick()
        dW, db, *_ = *grads[:used], None
        return [None if dW is None else dW.T, db]


class TiedLookup(Reuse):
    """One lookup in an embedding that is tied to a `TiedOutput`.

    Give each lookup its own `TiedLookup`, for example one in the encoder and one in the decoder. Its `backward` always
    adds to the shared gradient, so the `backward` of the `TiedOutput`, which overwrites it, must run first.

    ::

        y = table(ids)

    Parameters
    ----------
    table : Layer
        The shared embedding, such as a `TokenTable` or a `TimeEmbedding`.
    """

    uses_cache = True
    takes_ids = True

    def __init__(self, table: AnyLayer) -> None:
        checks.layer("table", table)
        self.table: Any = table

    @property
    def layer(self) -> Any:
        """The shared embedding, which is the same as `table`."""
        return self.table

    def forward(  # type: ignore[override]
        self, ids: ArrayLike, train_flg: bool = True, *, seq: Sequences | None = None
    ) -> Array:
        """Return the embedding's vectors (..., D) for `ids`. It gets `train_flg` and `seq` if it takes them."""
        return super().forward(ids, train_flg=train_flg, seq=seq)

    def _must_add(self, layer: object) -> bool:
        return True

    def backward(self, dout: ArrayLike) -> None:  # type: ignore[override]
        """Add to the embedding's `grads`, given `dout` (..., D), and return None, since ids have no gradient."""
        options = {"accumulate": True} if fuses(self.table, "accumulate") else {}
        self._backward_by(self.table.backward, [dout], **options)
