"""Predicts the next value of a noisy series from the 32 before it, with a small Transformer.

python examples/time_series.py
"""

import numpy as np

import fastseq

WINDOW = 32


class Regressor(fastseq.BaseModel):
    def __init__(self, width: int) -> None:
        fresh = fastseq.Fresh(width)
        self.body = fastseq.Sequential(
            fresh.affine(1, width),
            fastseq.SinusoidalPositions(),
            fastseq.EncoderStack.create(2, width, 4, 2 * width, dropout=0.0, pre_norm=True),
            fastseq.MeanPooling(),
            fresh.affine(width, 1),
        )
        self.loss_layer = fastseq.MeanSquaredError()

    def predict(self, windows: np.ndarray) -> np.ndarray:
        """(N, WINDOW) -> (N,)"""
        return self.body.forward(windows[:, :, None])[:, 0]

    def forward(self, windows: np.ndarray, targets: np.ndarray) -> float:
        return self.loss_layer.forward(self.predict(windows), targets)

    def backward(self, dout: float = 1) -> None:
        self.body.backward(self.loss_layer.backward(dout)[:, None])


def main() -> None:
    np.random.seed(0)
    times = np.arange(6000)
    series = np.sin(times / 2) + 0.5 * np.sin(times / 7) + 0.05 * np.random.randn(len(times))
    spans = np.lib.stride_tricks.sliding_window_view(series, WINDOW + 1)  # each window, and the value after it
    training = np.random.permutation(spans[:5000])
    batches = [(chunk[:, :-1], chunk[:, -1]) for chunk in np.split(training, 100)]
    windows = spans[5000 + WINDOW :, :-1]  # later than all that it trains on
    targets = spans[5000 + WINDOW :, -1]

    model = Regressor(32)
    plan = fastseq.TrainingPlan(max_steps=600, schedule="linear", warmup_steps=30, log_every=200)
    fastseq.fit(model, fastseq.AdamW(0.005), batches, plan)
    with fastseq.no_backward():
        errors = model.predict(windows) - targets
    print(f"mean squared error: {np.mean(errors**2):.4f}")
    print(f"that of repeating the last value: {np.mean((windows[:, -1] - targets) ** 2):.4f}")


if __name__ == "__main__":
    main()
