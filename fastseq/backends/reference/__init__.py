"""The specification: every op of the contract as plain array code, for any float type."""

from fastseq.backends.reference.activation import affine_likeliest, likeliest, sigmoid, softmax
from fastseq.backends.reference.affine import affine_backward, affine_forward
from fastseq.backends.reference.arrays import empty
from fastseq.backends.reference.attention import (
    attention_backward,
    attention_forward,
    attention_weights,
    cached_attention,
)
from fastseq.backends.reference.embedding import (
    bag_dots,
    bag_scatter,
    bag_sums,
    embedding_backward,
    embedding_forward,
    sampled_loss,
)
from fastseq.backends.reference.feed_forward import activated_affine, feed_forward, feed_forward_backward
from fastseq.backends.reference.layer_norm import add_dropped, add_norm_backward, add_norm_forward
from fastseq.backends.reference.loss import affine_loss_backward, affine_loss_forward, loss_backward, loss_forward
from fastseq.backends.reference.noise import dropout
from fastseq.backends.reference.recurrent import recurrent_backward, recurrent_forward
from fastseq.backends.reference.relative_attention import relative_attention_backward, relative_attention_forward
from fastseq.backends.reference.update import adam_step, add_scaled, momentum_step, norms, rms_step, scale
