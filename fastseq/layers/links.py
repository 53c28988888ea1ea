"""The steps that a `Sequential`, a block or a stack takes in one pass. Each link keeps what its backward needs.

A residual link hands its sum on undone, as a `Stream`. So one kernel does its dropout, the sum and the norm that comes
next, even where that norm belongs to the next block. The fusion never looks inside the branch.
"""

from typing import Any, NamedTuple

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Activation, Array
from fastseq.layers.activation import ACTIVATIONS, ElementwiseLayer
from fastseq.layers.affine import ProductLayer
from fastseq.layers.base import Like
from fastseq.layers.dropout import DropoutLayer, TimeDropout, dropped
from fastseq.layers.normalization import Normalization, Normed, Stream, StreamGradient
from fastseq.layers.over_time import CrossAttention, for_rows
from fastseq.layers.protocol.calling import is_stock, result_of, run
from fastseq.layers.sequences import Sequences


class Sum:
    """Adds a stream up, where no stock norm follows to do it."""

    _total: Like | None = None  # None if there was no branch

    def forward(self, stream: Stream) -> Array:
        if stream.branch is None:
            return stream.x
        self._draw = stream.draw
        self._total = Like.of(stream.x)
        return backend_for(stream.x).add_dropped(stream.x, stream.branch, stream.draw)

    def backward(self, dtotal: Array) -> StreamGradient:
        if self._total is None or dtotal is None:  # the layer above may have been told that no dx is needed
            return StreamGradient(dtotal)
        dtotal = self._total.checked("the gradient of a residual sum", dtotal)
        return StreamGradient(dtotal, dropped(dtotal, self._draw))  # a copy, which the branch may write over


class NormOfSum:
    """Adds a stream up and norms it: in one kernel if the norm is stock. None stands for no norm."""

    def __init__(self, norm: Any, train_flg: bool) -> None:
        self.fused = is_stock(norm, Normalization)
        self._norm = norm if self.fused or norm is None else for_rows(norm, train_flg)
        self._train_flg = train_flg

    def forward(self, stream: Stream, seq: Sequences | None, want_total: bool) -> Normed:
        if self.fused:
            return self._norm._norm_of_sum(stream, want_total)
        self._sum = Sum()
        total = checks.floats("x", self._sum.forward(stream))
        self._total = Like.of(total)
        if self._norm is None:
            return Normed(total, total)
        out = run(self._norm, total, seq, self._train_flg)
        return Normed(result_of(self._norm, "forward", out, total.shape, total), total)

    def backward(self, dout: Array, dtotal: Array | None) -> StreamGradient:
        if self.fused:
            return self._norm._backward_to_sum(dout, dtotal)
        dx = self._total.checked("dout", dout)
        if self._norm is not None:
            dx = result_of(self._norm, "backward", self._norm.backward(dx), dx.shape, dx)
        if dtotal is not None:
            dx = backend_for(dx).add_dropped(dx, self._total.checked("dout", dtotal), None)
        return self._sum.backward(dx)


class Link:
    parts: tuple[Any, ...]  # the layers that it runs

    def forward(self, stream: Stream, seq: Sequences | None, needs_dx: bool) -> Stream:
        raise NotImplementedError

    def backward(self, gradient: StreamGradient) -> StreamGradient:
        raise NotImplementedError


class Plain(Link):
    """layer(x)"""

    def __init__(self, layer: Any, train_flg: bool) -> None:
        self.parts = (layer,)
        self.layer = layer
        self._train_flg = train_flg

    def forward(self, stream: Stream, seq: Sequences | None, needs_dx: bool) -> Stream:
        self._fused = stream.branch is not None and is_stock(self.layer, Normalization)
        if self._fused:
            return Stream(self.layer._norm_of_sum(stream, want_total=False).out)
        self._sum = Sum()
        x = self._sum.forward(stream)
        if is_stock(self.layer, TimeDropout) and not (self.layer.train_flg and self.layer.dropout_ratio):
            self._called = None  # it would only make a copy
            return Stream(x)
        self._called = self.layer if seq is None else for_rows(self.layer, self._train_flg)
        return Stream(run(self._called, x, seq, self._train_flg, needs_dx))

    def backward(self, gradient: StreamGradient) -> StreamGradient:
        if self._fused:
            return self.layer._backward_to_sum(gradient.dx, None)
        dx = gradient.dx if self._called is None else self._called.backward(gradient.dx)
        return self._sum.backward(dx)


class ActivatedPair(Link):
    """down(activation(up(x))), where the two stock products apply the activation and its slopes."""

    def __init__(self, up: ProductLayer, activation: Activation, down: ProductLayer, *others: Any) -> None:
        self.parts = up, *others, down
        self._up = up
        self._activation = activation
        self._down = down

    def forward(self, stream: Stream, seq: Sequences | None, needs_dx: bool) -> Stream:
        self._sum = Sum()
        hidden = self._up._activated(self._sum.forward(stream), self._activation)
        self._slopes = hidden.slopes
        return Stream(self._down.forward(hidden.y, seq=seq))

    def backward(self, gradient: StreamGradient) -> StreamGradient:
        dhidden = self._down._backward_through(gradient.dx, self._slopes)
        return self._sum.backward(self._up.backward(dhidden))


def can_pair(up: Any, down: Any) -> bool:
    """Whether both are stock products of one float type, so that the one can use the slopes that the other saved."""
    stock = is_stock(up, ProductLayer) and is_stock(down, ProductLayer)
    return stock and up._weights()[0].dtype == down._weights()[0].dtype


def fusable_activation(layer: Any) -> Activation | None:
    """Its name, if it is a stock one that a product can apply."""
    return layer._function if is_stock(layer, ElementwiseLayer) and layer._function in ACTIVATIONS else None


def with_activations_fused(links: list[Link]) -> list[Link]:
    fused: list[Link] = []
    for link in links:
        fused.append(link)
        if type(link) is Plain and is_stock(link.layer, ProductLayer):
            layers = [last.layer for last in fused[-3:] if isinstance(last, Plain)]
            activation = fusable_activation(layers[1]) if len(layers) == 3 else None
            if activation and can_pair(layers[0], layers[2]):
                fused[-3:] = [ActivatedPair(layers[0], activation, layers[2], layers[1])]
    return fused


class Branch(NamedTuple):
    """A layer with a residual connection around it."""

    layer: Any
    norm: Any
    block: DropoutLayer  # draws the mask
    reads_memory: bool = False


class ResidualLink(Link):
    def __init__(self, branch: Branch) -> None:
        self.parts = (branch.layer,) if branch.norm is None else (branch.layer, branch.norm)
        self._block = branch.block
        self._norm = NormOfSum(branch.norm, branch.block.train_flg)
        wrap: Any = CrossAttention if branch.reads_memory else for_rows
        self._layer = wrap(branch.layer, branch.block.train_flg)

    def is_plain_sum(self) -> bool:
        """Whether its norm is fused, its layer is called as it is, and no dropout falls."""
        has_dropout = self._block.train_flg and self._block.dropout_ratio
        return self._norm.fused and self._layer is self.parts[0] and not has_dropout

    def _with_branch(self, x: Array, branch_input: Array, seq: Sequences | None) -> Stream:
        out = run(self._layer, branch_input, seq, self._block.train_flg)
        return Stream(x, result_of(self.parts[0], "forward", out, x.shape, x), self._block._draw())

    def _through_branch(self, gradient: StreamGradient) -> Array:
        dbranch = gradient.dbranch
        assert dbranch is not None
        return result_of(self.parts[0], "backward", self._layer.backward(dbranch), dbranch.shape, dbranch)


class PreNorm(ResidualLink):
    """x + dropout(layer(norm(x)))"""

    def forward(self, stream: Stream, seq: Sequences | None, needs_dx: bool) -> Stream:
        normed = self._norm.forward(stream, seq, want_total=True)
        assert normed.total is not None
        stream = self._with_branch(normed.total, normed.out, seq)
        if self._norm.fused:
            self.parts[1]._offer_result_to(self.parts[0], normed.out)
        return stream

    def backward(self, gradient: StreamGradient) -> StreamGradient:
        return self._norm.backward(self._through_branch(gradient), gradient.dx)


class PostNorm(ResidualLink):
    """norm(x + dropout(layer(x)))"""

    def forward(self, stream: Stream, seq: Sequences | None, needs_dx: bool) -> Stream:
        self._sum = Sum()
        x = checks.floats("x", self._sum.forward(stream))
        return Stream(self._norm.forward(self._with_branch(x, x, seq), seq, want_total=False).out)

    def backward(self, gradient: StreamGradient) -> StreamGradient:
        inner = self._norm.backward(gradient.dx, None)
        dx = inner.dx if self._norm.fused else inner.dx.copy()  # another norm may hand back the caller's own array
        backend_for(dx).add_scaled(dx, self._through_branch(inner), 1.0)
        return self._sum.backward(dx)
