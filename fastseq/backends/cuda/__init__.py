"""The ops of the contract for float32 CuPy arrays: cuBLAS for the products, and `kernels/` around them.

No op waits for the device. This package is imported when the first CuPy array is met.
"""

from fastseq.backends.cuda.affine import (
    activated_affine,
    affine_backward,
    affine_forward,
    feed_forward,
    feed_forward_backward,
)
from fastseq.backends.cuda.arrays import empty
from fastseq.backends.cuda.attention import (
    attention_backward,
    attention_forward,
    attention_weights,
    cached_attention,
    relative_attention_backward,
    relative_attention_forward,
)
from fastseq.backends.cuda.embedding import (
    bag_dots,
    bag_scatter,
    bag_sums,
    embedding_backward,
    embedding_forward,
    sampled_loss,
)
from fastseq.backends.cuda.faults import fetch, vetted
from fastseq.backends.cuda.layer_norm import add_dropped, add_norm_backward, add_norm_forward, dropout
from fastseq.backends.cuda.loss import (
    affine_likeliest,
    affine_loss_backward,
    affine_loss_forward,
    likeliest,
    loss_backward,
    loss_forward,
    sigmoid,
    softmax,
)
from fastseq.backends.cuda.recurrent import recurrent_backward, recurrent_forward
from fastseq.backends.cuda.update import adam_step, add_scaled, momentum_step, norms, rms_step, scale
