"""A language model whose feed-forward layers are mixtures of experts, with the Switch Transformer's balancing loss."""

import numpy as np
from numpy.typing import NDArray

import fastseq

Array = NDArray[np.float32]


class MixtureOfExperts(fastseq.Layer):
    """Sends each token (R, D) to its likeliest expert, and scales the result by that probability."""

    kept_layers = ("router",)  # add_lora and quantize leave it alone

    def __init__(self, fresh: fastseq.Fresh, n_experts: int, d_ff: int, balance: float = 0.01) -> None:
        self.router = fresh.affine(fresh.d_model, n_experts)
        self.softmax = fastseq.Softmax()
        self.experts = [fresh.feed_forward(d_ff, "gelu") for _ in range(n_experts)]
        self.balance = balance

    def forward(self, x: Array) -> Array:
        probs = self.softmax.forward(self.router.forward(x))  # (R, E)
        chosen = probs.argmax(axis=1)
        gates = probs.max(axis=1, keepdims=True)
        ys = np.zeros_like(x)
        for e in np.unique(chosen):  # an expert that gets no token has no gradient in this step
            ys[chosen == e] = self.experts[e].forward(x[chosen == e])

        # The balancing loss is E * sum(share of the tokens * mean probability), and is least when both are even.
        self.shares = np.bincount(chosen, minlength=len(self.experts)) / len(x)
        slopes = self.balance * len(self.experts) * self.shares / len(x)  # (E,), its gradient for each token's probs
        balancing_loss = fastseq.AuxiliaryLoss((probs * slopes).sum())
        self.save_for_backward((chosen, gates, ys, slopes, balancing_loss))
        return gates * ys

    def backward(self, dout: Array) -> Array:
        chosen, gates, ys, slopes, balancing_loss = self.saved_for_backward()
        dprobs = np.tile(balancing_loss.backward() * slopes, (len(dout), 1))
        dprobs[np.arange(len(dout)), chosen] += (dout * ys).sum(axis=1)
        dx = self.router.backward(self.softmax.backward(dprobs))
        dys = gates * dout
        for e in np.unique(chosen):
            dx[chosen == e] += self.experts[e].backward(dys[chosen == e])
        return dx


def batches(epoch: int) -> list[tuple[NDArray[np.int64], ...]]:
    """Each sequence counts upwards modulo 20, in a stride of its own."""
    rng = np.random.default_rng(epoch)
    ids = (rng.integers(20, size=(50, 32, 1)) + rng.integers(1, 6, size=(50, 32, 1)) * np.arange(13)) % 20
    return [(batch[:, :-1], batch[:, 1:]) for batch in ids]


np.random.seed(0)
model = fastseq.Llama(20, d_model=32, n_heads=4, n_layers=2, d_ff=64)
model.replace("*.feed_forward", lambda old: MixtureOfExperts(fastseq.Fresh(32, 0.02), n_experts=4, d_ff=64))
fastseq.check_gradients(model, *batches(0)[0])
fastseq.fit(model, fastseq.AdamW(0.005), batches, fastseq.TrainingPlan(max_epochs=10, log_every=100))

xs, ts = batches(100)[0]
right = model.predict(xs).argmax(axis=2) == ts
print(f"next numbers right: {right[:, 1:].mean():.1%}")  # the stride shows from the second number on
print(f"least share of an expert: {min(block.feed_forward.shares.min() for block in model.stack.blocks):.1%}")
