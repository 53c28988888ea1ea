"""A language model with a layer of our own in each block. It learns to add, and answers from the cache.

python examples/own_block.py
"""

import numpy as np

import fastseq

CHARACTERS = "0123456789+="
WIDTH = 64


class TokenShift(fastseq.Layer):
    """Adds to each step a learned share of the step before it."""

    uses_cache = True

    def __init__(self, width: int) -> None:
        super().__init__(share=np.full(width, 0.5, np.float32))

    def forward(self, x: np.ndarray, *, seq: fastseq.Sequences) -> np.ndarray:
        (share,) = self.params
        previous = np.roll(x, 1, axis=0)  # x is (R, D): all the sequences, end to end
        previous[seq.positions == 0] = 0
        if seq.cache is not None:  # x is only the newest steps
            previous[seq.offsets[:-1]] = seq.cache.states.get(self, 0)
            seq.cache.states[self] = x[seq.offsets[1:] - 1]
        self.save_for_backward({"previous": previous, "firsts": seq.positions == 0})
        return x + share * previous

    def backward(self, dout: np.ndarray) -> np.ndarray:
        saved = self.saved_for_backward()
        (share,) = self.params
        self.grads[0][...] = (dout * saved["previous"]).sum(axis=0)
        dprevious = dout * share
        dprevious[saved["firsts"]] = 0
        return dout + np.roll(dprevious, -1, axis=0)


def block(fresh: fastseq.Fresh) -> fastseq.Layer:
    attention = fresh.attention(4, causal=True, n_kv_heads=2, rotary=fastseq.RotaryPositions(WIDTH // 4))
    return fastseq.Sequential(
        fastseq.Residual(fastseq.Sequential(TokenShift(WIDTH), attention), fresh.rms_norm()),
        fastseq.Residual(fresh.gated_feed_forward(2 * WIDTH), fresh.rms_norm()),
    )


def encode(text: str) -> list[int]:
    return [CHARACTERS.index(character) for character in text]


def main() -> None:
    np.random.seed(0)
    sums = [encode(f"{a:02}+{b:02}={a + b:02}") for a in range(50) for b in range(50)]
    ids = np.random.permutation(sums)  # (2500, 8)
    labels = ids[:, 1:].copy()
    labels[:, :5] = -1  # only the answer is scored
    batches = [(ids[i : i + 100, :-1], labels[i : i + 100]) for i in range(0, len(ids), 100)]

    fresh = fastseq.Fresh(WIDTH, std=0.05, bias=False)
    body = fastseq.Stack([block(fresh), block(fresh)], fresh.rms_norm())
    model = fastseq.LanguageModel(fresh.table(len(CHARACTERS)), body)
    fastseq.check_gradients(model, ids[:2, :-1], ids[:2, 1:])
    fastseq.check_decoding(model, ids[:2])

    plan = fastseq.TrainingPlan(max_steps=600, schedule="cosine", warmup_steps=50, max_grad=1.0, log_every=200)
    fastseq.fit(model, fastseq.AdamW(0.005), batches[1:], plan, valid=batches[:1])
    answers = np.array(fastseq.sample(model, ids[:100, :6], 2, temperature=0))
    print(f"right answers to unseen sums: {(answers == ids[:100, 6:]).all(axis=1).mean():.0%}")


if __name__ == "__main__":
    main()
