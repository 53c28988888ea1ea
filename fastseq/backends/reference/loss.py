from fastseq.backends.compressed import floats_of
from fastseq.backends.contract import Array, Saved, Scalar
from fastseq.backends.devices import array_module
from fastseq.backends.reference.affine import affine_backward, affine_forward


def loss_forward(logits: Array, labels: Array, smoothing: float) -> tuple[Scalar, Saved]:
    xp = array_module(logits)
    counted = labels >= 0
    labels = labels[counted]
    log_p = log_softmax(logits[counted])

    losses = -log_p[xp.arange(len(labels)), labels]
    if smoothing and len(labels):  # avoids 0 * inf, since log_p may hold -inf
        losses = (1 - smoothing) * losses - smoothing * log_p.mean(axis=1)
    return float(losses.sum(dtype=xp.float64)) / max(len(labels), 1), (log_p, labels, counted, smoothing)


def loss_backward(saved: Saved, dloss: float) -> Array:
    log_p, labels, counted, smoothing = saved
    xp = array_module(log_p)
    dlogits = xp.zeros((len(counted), log_p.shape[1]), log_p.dtype)
    if len(labels):
        error = xp.exp(log_p) - smoothing / log_p.shape[1]  # softmax minus target
        error[xp.arange(len(labels)), labels] -= 1 - smoothing
        dlogits[counted] = error * (dloss / len(labels))
    return dlogits


def affine_loss_forward(
    x: Array, W: Array, b: Array | None, labels: Array, smoothing: float, for_dx_alone: bool = False
) -> tuple[Scalar, Saved]:
    x = array_module(x).where(labels[:, None] >= 0, x, 0)
    loss, saved = loss_forward(affine_forward(x, W, b), labels, smoothing)
    return loss, (x, W, saved)


def affine_loss_backward(saved: Saved, dloss: float, dW: Array | None, db: Array | None) -> Array:
    x, W, saved = saved
    return affine_backward(x, floats_of(W, x.dtype), loss_backward(saved, dloss), dW, db)


def log_softmax(logits: Array) -> Array:
    xp = array_module(logits)
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(axis=1, keepdims=True))


def log_probs_backward(log_p: Array, labels: Array, dlog_probs: Array) -> Array:
    """Returns the gradient of the logits (R, V), given that of `log_p` at each row's label."""
    xp = array_module(log_p)
    is_label = xp.arange(log_p.shape[1]) == labels[:, None]
    return (is_label - xp.exp(log_p)) * dlog_probs[:, None]


def affine_log_probs(
    x: Array, W: Array, b: Array | None, labels: Array, for_dx_alone: bool = False
) -> tuple[Array, Saved]:
    log_p = log_softmax(affine_forward(x, W, b))
    return log_p[array_module(x).arange(len(labels)), labels], (x, W, log_p, labels)


def affine_log_probs_backward(saved: Saved, dlog_probs: Array, dW: Array | None, db: Array | None) -> Array:
    x, W, log_p, labels = saved
    return affine_backward(x, floats_of(W, x.dtype), log_probs_backward(log_p, labels, dlog_probs), dW, db)
