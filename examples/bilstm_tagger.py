"""Tags each token of padded sentences with a BiLSTM. A tag says whether its token lies between two brackets.

python examples/bilstm_tagger.py
"""

import numpy as np

import fastseq

OPEN = 0
CLOSE = 1
VOCAB_SIZE = 8
LONGEST = 20


class Tagger(fastseq.BaseModel):
    def __init__(self, width: int) -> None:
        fresh = fastseq.Fresh(width)

        def lstm_weights() -> list[np.ndarray]:
            return [fresh.matrix(width, 4 * width), fresh.matrix(width, 4 * width), np.zeros(4 * width, np.float32)]

        lstm = fastseq.TimeBiLSTM(*lstm_weights(), *lstm_weights())
        self.body = fastseq.Sequential(fresh.table(VOCAB_SIZE), lstm, fresh.affine(2 * width, 2))
        self.loss_layer = fastseq.SoftmaxWithLoss()

    def forward(self, ids: np.ndarray, lengths: np.ndarray, tags: np.ndarray) -> float:
        seq = fastseq.Sequences.of(ids, lengths)
        scores = self.body.forward(seq.pack(ids), seq=seq)  # (R, 2): a row for each real token
        return self.loss_layer.forward(scores, seq.pack(tags))

    def backward(self, dout: float = 1) -> None:
        self.body.backward(self.loss_layer.backward(dout))

    @fastseq.no_backward()
    def predict(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        seq = fastseq.Sequences.of(ids, lengths)
        return seq.unpack(self.body.forward(seq.pack(ids), seq=seq)).argmax(axis=2)


def random_batch(count: int) -> fastseq.Batch:
    lengths = np.random.randint(3, LONGEST + 1, count)
    real = np.arange(LONGEST) < lengths[:, None]
    ids = np.where(real, np.random.randint(VOCAB_SIZE, size=real.shape), -1)
    opened_before = np.cumsum(ids == OPEN, axis=1) > 0
    closed_after = np.cumsum(ids[:, ::-1] == CLOSE, axis=1)[:, ::-1] > 0  # only a backward reader can know
    tags = (opened_before & closed_after).astype(int)
    return fastseq.Batch([ids, lengths, tags], tokens=int(lengths.sum()))


def main() -> None:
    np.random.seed(0)
    batches = [random_batch(32) for _ in range(100)]
    held_out = random_batch(500)

    def accuracy(model: Tagger) -> float:
        ids, lengths, tags = held_out.inputs
        right = model.predict(ids, lengths) == tags
        return right[ids >= 0].mean()

    model = Tagger(32)
    plan = fastseq.TrainingPlan(max_steps=300, checkpoint_every=100, log_every=100)
    fastseq.fit(model, fastseq.Adam(0.01), batches, plan, valid=[held_out], metrics={"accuracy": accuracy})
    print(f"right tags in unseen sentences: {accuracy(model):.1%}")


if __name__ == "__main__":
    main()
