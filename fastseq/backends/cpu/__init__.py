"""The ops of the contract on the compiled kernels, for float32. Nothing here calls NumPy's BLAS."""

import importlib.util

if importlib.util.find_spec(f"{__name__}._fastseq_kernels") is None:
    raise ImportError(
        f"fastseq's kernels are not built in {__path__[0]}. If that is a source folder, it hides any installed "
        "copy: start Python in another folder, or build in place with `pip install -e .`"
    )

from fastseq.backends.cpu import isa, precision, threadpoolctl_hook, threads
from fastseq.backends.cpu.activation import affine_likeliest, likeliest, sigmoid, softmax
from fastseq.backends.cpu.affine import affine_backward, affine_forward
from fastseq.backends.cpu.affine_loss import affine_loss_backward, affine_loss_forward
from fastseq.backends.cpu.arrays import empty
from fastseq.backends.cpu.attention import attention_backward, attention_forward, attention_weights, cached_attention
from fastseq.backends.cpu.embedding import (
    bag_dots,
    bag_scatter,
    bag_sums,
    embedding_backward,
    embedding_forward,
    sampled_loss,
)
from fastseq.backends.cpu.feed_forward import activated_affine, feed_forward, feed_forward_backward
from fastseq.backends.cpu.layer_norm import add_dropped, add_norm_backward, add_norm_forward
from fastseq.backends.cpu.loss import loss_backward, loss_forward
from fastseq.backends.cpu.noise import dropout
from fastseq.backends.cpu.recurrent import recurrent_backward, recurrent_forward
from fastseq.backends.cpu.relative_attention import relative_attention_backward, relative_attention_forward
from fastseq.backends.cpu.update import adam_step, add_scaled, momentum_step, norms, rms_step, scale
