"""The ops that a backend provides. `reference/` states what each one computes.

Arguments are already checked: shapes agree, ids are in range, and float inputs share one type and
device. Any array may have any strides, byte order or alignment. Inputs are not modified and results
are fresh arrays. Arguments named `out` or `d...` after the incoming gradient are overwritten, whatever
they held and whatever their float type. `saved` is private to the backend that made it. It may refer to float inputs
but not to results, and backward does not modify it. If a weight's gradient is None, the weight is frozen or absent, and
that gradient is not computed.

The W of `affine_forward`, `affine_backward`, `activated_affine` and the fused loss may be a `CompressedWeight`, on the
CPU, and so may that of `embedding_forward` and `bag_sums`. Its gradient is then None. If it is quantised, a
forward matmul first rounds x to 8 bits, in groups of 32. `affine_backward` rounds dy likewise, and each row of W in
groups of 64. The fused loss's backward pass rounds neither.

    N batch    T steps     D input width    H hidden width    G gates
    R rows     V classes, or embeddings        K rows in a bag      F inner width
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import NDArray

Array = NDArray[Any]
Saved = Any
Scalar = Any  # a float, or on a GPU a 0-d array, so that the host need not wait for it
Cell = Literal["tanh", "lstm", "gru"]
Activation = Literal["relu", "gelu", "gelu_tanh", "swish"]  # those that a matmul or a gate can apply
Elementwise = Literal["relu", "gelu", "gelu_tanh", "swish", "tanh"]

# The ops and elementwise functions for which a backend has no code of its own and falls back to the reference. Only a
# test reads this list. It ensures that every slow path is a deliberate choice.
LEFT_TO_REFERENCE: dict[str, set[str]] = {
    "cpu": {"max_pool_backward"},
    "cuda": {
        "affine_log_probs",
        "affine_log_probs_backward",
        "sparse_scatter",
        "store_in_cache",
        "read_from_cache",
        "unfold",
        "fold",
        "convolve",
        "max_pool",
        "max_pool_backward",
    },
}

DROPOUT_BITS = 24


class DropoutMask(NamedTuple):
    """A dropout mask. Element (row, col) is kept if the hash of (key, row, col) is at least `threshold`."""

    key: int  # 64 bits
    threshold: int  # the dropout probability times 2**DROPOUT_BITS
    scale: float  # multiplies the elements that are kept


class Norm(NamedTuple):
    """gamma * (x - mean) / sqrt(variance + epsilon) + beta, along each row.

    If `centred` is false, the mean is taken to be zero, which gives RMSNorm.
    """

    gamma: Array
    beta: Array | None
    epsilon: float
    centred: bool = True


# The optimizers' update rules. Each first multiplies the param by `kept`, which applies weight decay. `rate` is the
# learning rate, and `kind` is the fixed number by which the kernels know the rule.


class Decay(NamedTuple):
    kept: float
    kind: int = 0


class Descent(NamedTuple):
    """param -= rate * grad"""

    kept: float
    rate: float
    kind: int = 1


class MomentumStep(NamedTuple):
    """v = momentum * v - rate * grad, then param += v_gain * v + grad_gain * grad"""

    kept: float
    rate: float
    momentum: float
    v_gain: float
    grad_gain: float
    kind: int = 2


class RmsStep(NamedTuple):
    """h = decay * h + gain * grad^2, then param -= rate * grad / (sqrt(h) + epsilon)"""

    kept: float
    rate: float
    decay: float
    gain: float
    epsilon: float
    kind: int = 3


class AdamStep(NamedTuple):
    """Updates the moments m and v, then param -= rate * m / (sqrt(v) + epsilon). `rate` has the bias correction."""

    kept: float
    rate: float
    beta1: float
    beta2: float
    epsilon: float
    kind: int = 4


Rule = Decay | Descent | MomentumStep | RmsStep | AdamStep
States = Sequence[Sequence[Array]]  # for each kind of state, an array for each weight
Rows = Sequence[Array | None] | None


class Slide(NamedTuple):
    """Describes how a window moves along one axis. The padding is added at both ends."""

    size: int
    stride: int = 1
    padding: int = 0

    def places(self, length: int) -> int:
        return (length + 2 * self.padding - self.size) // self.stride + 1


class Window(NamedTuple):
    """A 2-D sliding window. It must fit inside the padded images (N, H, W, C) that it is used with."""

    down: Slide
    across: Slide

    @property
    def cells(self) -> int:
        return self.down.size * self.across.size

    def grid(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """Returns N, and the number of window positions along each axis, H' and W'."""
        return shape[0], self.down.places(shape[1]), self.across.places(shape[2])


POINT = Window(Slide(1), Slide(1))


class AttentionProblem(NamedTuple):
    """dropout(softmax(scale * q k^T + bias + distance bias, over the visible keys)) v

    A query that sees no key gives zeros. A masked pair has no effect, even through a NaN. Heads may
    be strided views of a wider projection. kv_heads divides heads, and query head h reads key
    head h // (heads // kv_heads).
    """

    q: Array  # (N, heads, Tq, d)
    k: Array  # (N, kv_heads, Tk, d)
    v: Array  # (N, kv_heads, Tk, dv)
    scale: float
    causal: bool = False  # a sequence's last query is aligned with its last key
    mask: Array | None = None  # (N, heads, Tq, Tk), boolean, True = may attend; may be a broadcast view
    bias: Array | None = None  # (N, heads, Tq, Tk); may be a broadcast view
    dropout: DropoutMask | None = None  # the mask's rows run over (N, heads, Tq)
    # Sequences packed end to end, as host int64 arrays that rise from 0 to Tq and to Tk. Queries
    # query_offsets[s]:query_offsets[s + 1] see only the same range of key_offsets. Give both or neither.
    query_offsets: Array | None = None
    key_offsets: Array | None = None
    # (heads, 2 L - 1), where no sequence has more than L queries or L keys. With a sequence's last query aligned with
    # its last key, a key delta positions after the query adds distance_bias[head, L - 1 + delta] to the score.
    distance_bias: Array | None = None
    window: int | None = None  # at least 1. With that alignment, a query sees only keys with abs(delta) < window.


class Backend(Protocol):
    def empty(self, shape: tuple[int, ...], like: Array) -> Array:
        """Returns an uninitialised, C-ordered array with the float type and device of `like`."""

    def affine_forward(self, x: Array, W: Array, b: Array | None) -> Array:
        """x (R, D), W (D, H), b (H,) -> (R, H)"""

    def affine_backward(
        self, x: Array, W: Array, dy: Array, dW: Array | None, db: Array | None, slopes: Saved = None
    ) -> Array:
        """Returns dx. If x came from `activated_affine`, pass its slopes to backpropagate through the activation."""

    def matmul(self, a: Array, b: Array, out: Array, factor: float, accumulate: bool) -> None:
        """out (R, H) = factor * a b, for a (R, D) and b (D, H). With `accumulate`, the result is added to out."""

    def activated_affine(
        self, x: Array, W: Array, b: Array | None, activation: Activation, for_backward: bool = True
    ) -> tuple[Array, Saved]:
        """Returns y = activation(x W + b), and the activation's slopes (derivatives) if `for_backward`, else None.

        The slopes may refer to y, so y must not change until backward.
        """

    def unfold(self, x: Array, window: Window) -> Array:
        """im2col: x (N, H, W, C) -> (N H' W', cells C). A row holds the pixels under one window; padding is zero."""

    def fold(self, rows: Array, shape: tuple[int, ...], window: Window) -> Array:
        """The gradient of `unfold`. Each pixel of the images of `shape` gets the sum of its entries in `rows`."""

    def convolve(
        self, x: Array, W: Array, b: Array | None, window: Window, activation: Activation | None, shortcut: Array | None
    ) -> Array:
        """Returns activation(unfold(x) W + b + shortcut), for inference only. It and shortcut are (N H' W', F)."""

    def max_pool(self, x: Array, window: Window) -> Array:
        """x (N, H, W, C) -> (N, H', W', C). The padding is -inf."""

    def max_pool_backward(self, x: Array, dy: Array, window: Window) -> Array:
        """Returns dx. If several pixels tie for a window's maximum, the first gets the gradient."""

    def add_dropped(self, x: Array, branch: Array, mask: DropoutMask | None) -> Array:
        """x + dropout(branch), each (R, D)"""

    def add_norm_forward(
        self, x: Array, branch: Array | None, mask: DropoutMask | None, norm: Norm, for_backward: bool = True
    ) -> tuple[Array, Saved]:
        """Returns norm(total), where total is x + dropout(branch) or else x, and what is saved `for_backward`."""

    def add_norm_backward(
        self, saved: Saved, dout: Array, dtotal: Array | None, dgamma: Array | None, dbeta: Array | None
    ) -> tuple[Array, Array | None]:
        """Returns dx and dbranch. The input dtotal is the gradient that reached the total without passing the norm."""

    def normed_again(self, saved: Saved, norm: Norm) -> Array:
        """Recomputes the output of the `add_norm_forward` that made `saved`, up to rounding."""

    def embedding_forward(self, W: Array, ids: Array) -> Array:
        """W (V, D), ids (R,) int64 from 0 to V - 1 -> (R, D)"""

    def embedding_backward(self, ids: Array, dy: Array, dW: Array) -> None:
        """The gradients of repeated ids are summed."""

    def bag_sums(self, W: Array, ids: Array, weights: Array) -> Array:
        """ids and weights (N, K) -> (N, D), the weighted sum of each bag's rows of W"""

    def bag_dots(self, W: Array, ids: Array, x: Array) -> Array:
        """x (N, D) -> (N, K), x[n] . W[ids[n, k]]"""

    def bag_scatter(self, ids: Array, weights: Array, x: Array, dW: Array, accumulate: bool = False) -> None:
        """Sums weights[n, k] * x[n] into dW[ids[n, k]]. This is the gradient of W for both ops above."""

    def sparse_scatter(self, ids: Array, weights: Array, x: Array, dW: Array, stale: Array) -> None:
        """Like `bag_scatter`, but dW is already zero outside the rows `stale`, so only those rows are cleared."""

    def sampled_loss(self, W: Array, ids: Array, x: Array, positives: int) -> tuple[Scalar, Array]:
        """Returns the summed sigmoid cross-entropy of `bag_dots`, and its gradient (N, K).

        The first `positives` ids of each bag have label 1, and the rest 0.
        """

    def activate(self, x: Array, function: Elementwise) -> Array:
        """x (R,)"""

    def activate_backward(self, x: Array, dy: Array, function: Elementwise) -> Array:
        """-> dx"""

    def gate(self, x: Array, activation: Activation) -> Array:
        """x (R, 2 F) -> activation(x[:, :F]) * x[:, F:]"""

    def gate_backward(self, x: Array, dy: Array, activation: Activation) -> Array:
        """-> dx (R, 2 F)"""

    def rotate(self, x: Array, cos_sin: Array, positions: Array, inverse: bool, out: Array) -> None:
        """Applies RoPE: each head's halves (a, b) become (a cos - b sin, b cos + a sin).

        x and out are (R, heads d), and out may be x itself. Row p of cos_sin (P, d) holds d / 2 cosines and then as
        many sines. positions (R,) is int64, from 0 to P - 1. `inverse` negates the sines, which is the backward pass.
        """

    def sigmoid(self, x: Array) -> Array:
        """x (R,)"""

    def softmax(self, x: Array) -> Array:
        """x (R, V), with V at least 1"""

    def likeliest(self, logits: Array, count: int) -> tuple[Array, Array]:
        """Returns each row's `count` (1 to V) largest log-probabilities and their int64 ids. Lower ids win ties."""

    def affine_likeliest(self, x: Array, W: Array, b: Array, count: int) -> tuple[Array, Array]:
        """Returns `likeliest` of the logits x W + b. b may hold -inf."""

    def loss_forward(self, logits: Array, labels: Array, smoothing: float) -> tuple[Scalar, Saved]:
        """Mean softmax cross-entropy of logits (R, V) over the rows whose int64 label is not -1; 0 if none."""

    def loss_backward(self, saved: Saved, dloss: float) -> Array:
        """-> dlogits"""

    def affine_loss_forward(
        self, x: Array, W: Array, b: Array | None, labels: Array, smoothing: float, for_dx_alone: bool = False
    ) -> tuple[Scalar, Saved]:
        """The loss of the logits x W + b. Ignored rows have no effect. `for_dx_alone` hints that W and b are frozen."""

    def affine_loss_backward(self, saved: Saved, dloss: float, dW: Array | None, db: Array | None) -> Array:
        """-> dx"""

    def affine_log_probs(
        self, x: Array, W: Array, b: Array | None, labels: Array, for_dx_alone: bool = False
    ) -> tuple[Array, Saved]:
        """-> each label's log-probability (R,) under the logits x W + b, and saved. No label is ignored."""

    def affine_log_probs_backward(self, saved: Saved, dlog_probs: Array, dW: Array | None, db: Array | None) -> Array:
        """dlog_probs (R,) -> dx"""

    def recurrent_forward(
        self,
        cell: Cell,
        xs: Array,
        Wx: Array,
        Wh: Array,
        b: Array | None,
        state: Sequence[Array | None],
        lengths: Array | None = None,
    ) -> tuple[Array, Sequence[Array], Saved]:
        """xs (N, T, D), Wx (D, G H), Wh (H, G H), b (G H,), state [h] or [h, c] -> hs (N, T, H), last state, saved

        None in the state means zeros. Past a sequence's int64 length, its input has no effect, its output is zero and
        its state does not change.
        """

    def recurrent_backward(
        self, saved: Saved, dhs: Array, dWx: Array | None, dWh: Array | None, db: Array | None, dc: Array | None = None
    ) -> tuple[Array, Sequence[Array]]:
        """Returns dxs and the initial state's gradient. The input dc is the last c's gradient; not with `lengths`."""

    def dropout(self, x: Array, mask: DropoutMask) -> Array:
        """x (R, D). The same call on a gradient is the backward pass."""

    def attention_forward(self, problem: AttentionProblem, out: Array) -> Saved:
        """out is (N, heads, Tq, dv). The caller allocates it, so that the heads can be written side by side."""

    def attention_backward(
        self,
        saved: Saved,
        dout: Array,
        dq: Array,
        dk: Array,
        dv: Array | None,
        dbias: Array | None = None,
        ddistance_bias: Array | None = None,
    ) -> None:
        """dbias has the full shape (N, heads, Tq, Tk). If v is k, dv may be None, and dk then gets the sum.

        dk and dv have the shapes of k and v, and sum over each group of query heads.
        """

    def attention_weights(self, saved: Saved) -> Array:
        """-> (N, heads, Tq, Tk), before dropout"""

    def store_in_cache(self, cache: Array, slots: Array, kv: Array) -> None:
        """Writes the keys and values kv (R, 2 kv_heads d) to their distinct int64 `slots` (R,) of a KV cache.

        The cache (2 kv_heads, V, d) is C-ordered, and has the heads of the keys and then those of the values. On the
        CPU it may be uint32 (2 kv_heads, V, d / 2). Word p then holds elements p and p + d / 2, rounded to bfloat16,
        in its upper and its lower half.
        """

    def read_from_cache(self, cache: Array, slots: Array) -> Array:
        """The reverse of `store_in_cache`, for int64 `slots` (R,) that may repeat -> (R, 2 kv_heads d)"""

    def cached_attention(
        self, q: Array, cache: Array, slots: Array, heads: int, scale: float, distance_bias: Array | None = None
    ) -> Array:
        """Each row of q (R, heads d) attends to its `slots` (R, S) in a KV cache -> (R, heads d)

        Slots are int64. A slot of -1 means no key, and comes last in its row. distance_bias is as in
        `AttentionProblem`, with L >= S and each query aligned with its own last key.
        """

    def relative_attention_forward(self, problem: AttentionProblem, probes: Array, r: Array, out: Array) -> Saved:
        """Causal attention with Tq <= Tk, whose bias is scale * (the query's probe . the row of r for the distance).

        probes (N Tq, heads d) and r (Tk, heads d) have their heads side by side. The last row of r is for distance 0.
        """

    def relative_attention_backward(
        self, saved: Saved, dout: Array, dq: Array, dk: Array, dv: Array
    ) -> tuple[Array, Array]:
        """-> dprobes, dr"""

    def add_scaled(self, y: Array, x: Array, factor: float) -> None:
        """y += factor * x"""

    def scale(self, x: Array, factor: float) -> None:
        """x *= factor"""

    def norms(self, arrays: Sequence[Array]) -> Array:
        """Returns each array's L2 norm in float64. It is finite even if the squares overflow the array's type."""

    def update(
        self, rules: Sequence[Rule], params: Sequence[Array], grads: Sequence[Array], states: States, rows: Rows = None
    ) -> None:
        """Updates each param, and its entry in each list of state, by its rule, as if one param after another.

        All rules are of one kind. `Decay` has one factor for all params, and takes no grads. If a matrix has an entry
        in `rows`, only those rows change. They must be distinct.
        """


OPS = tuple(name for name in vars(Backend) if not name.startswith("_"))
