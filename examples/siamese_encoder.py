"""Fine-tunes one pretrained encoder on both sides of a pair, with a contrastive loss: siamese_encoder.py [MODEL]"""

import sys

import numpy as np
from numpy.typing import NDArray

import fastseq

Array = NDArray[np.generic]
NAME = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"


class Tower(fastseq.Layer):
    """One use of the encoder: ids and mask (N, T) -> the mean of the hidden states at unit length, (N, D)"""

    def __init__(self, encoder: fastseq.Bert) -> None:
        self.encoder = fastseq.Reuse(encoder)  # it remembers this use's forward, and adds up the gradients

    def forward(self, ids: Array, mask: Array) -> Array:
        sums = self.encoder.encode(ids, mask, train_flg=True).sum(axis=1)  # padding gives zeros
        norms = np.linalg.norm(sums, axis=1, keepdims=True)
        self.save_for_backward((sums / norms, norms, ids.shape[1]))
        return sums / norms

    def backward(self, dout: Array) -> None:
        vectors, norms, steps = self.saved_for_backward()
        dsums = (dout - vectors * (dout * vectors).sum(axis=1, keepdims=True)) / norms
        self.encoder.encode_backward(dsums[:, None].repeat(steps, axis=1))


class Siamese(fastseq.BaseModel):
    """Each query should be closer to its own answer than to the other answers of the batch."""

    def __init__(self, encoder: fastseq.Bert, temperature: float = 0.05) -> None:
        self.queries = Tower(encoder)
        self.answers = Tower(encoder)
        self.loss = fastseq.SoftmaxWithLoss()
        self.temperature = temperature

    def forward(self, query_ids: Array, query_mask: Array, answer_ids: Array, answer_mask: Array) -> float:
        q = self.queries.forward(query_ids, query_mask)
        a = self.answers.forward(answer_ids, answer_mask)
        loss = self.loss.forward(q @ a.T / self.temperature, np.arange(len(q)))
        self.save_for_backward((q, a))
        return loss

    def backward(self, dout: float = 1) -> None:
        q, a = self.saved_for_backward()
        dlogits = self.loss.backward(dout) / self.temperature
        self.answers.backward(dlogits.T @ q)
        self.queries.backward(dlogits @ a)


def encoded(texts: list[str]) -> tuple[Array, Array]:
    ids, mask, _ = tokenizer.encode_padded(texts)
    return ids, mask


np.random.seed(0)
tokenizer = fastseq.Tokenizer.from_pretrained(NAME)
model = Siamese(fastseq.from_pretrained(NAME, head="none"))
teams = {"otter": "billing", "maple": "search", "comet": "shipping", "violin": "security", "cactus": "hiring"}
pairs = *encoded([f"the {team} team" for team in teams]), *encoded([f"they work on {job}" for job in teams.values()])
unseen = *encoded([f"what does {team} do?" for team in teams]), *encoded(list(teams.values()))

with fastseq.no_backward(), fastseq.no_dropout(model):
    print(f"loss on unseen wordings before: {model.forward(*unseen):.3f}")
result = fastseq.fit(model, fastseq.AdamW(5e-5), [pairs], fastseq.TrainingPlan(max_steps=30), valid=[unseen])
print(f"loss on unseen wordings after: {result.valid_loss:.3f}")
