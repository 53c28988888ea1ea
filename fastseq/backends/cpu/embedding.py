from fastseq.backends.contract import Array
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import dense, has_rows, new, overwriting, rows


def embedding_forward(W: Array, ids: Array) -> Array:
    if not has_rows(W):  # converting the rows asked for is cheaper than converting the table
        return dense(W[ids])
    y = new(len(ids), W.shape[1])
    kernels.gather(W, ids, y)
    return y


def embedding_backward(ids: Array, dy: Array, dW: Array) -> None:
    with overwriting(dW) as dW:
        kernels.scatter(rows(dy), ids, dW)
