"""Trains a small ViT from scratch on scikit-learn's handwritten digits, and scores it on an unseen quarter."""

import numpy as np
from sklearn.datasets import load_digits

import fastseq

digits = load_digits()
pixels = (digits.images[:, None] / 8 - 1).astype(np.float32)  # (1797, 1, 8, 8), from -1 to 1
np.random.seed(0)
test, train = np.split(np.random.permutation(len(pixels)), [len(pixels) // 4])


def batches(epoch: int) -> list[fastseq.Batch]:
    order = np.random.default_rng(epoch).permutation(train)
    return [fastseq.Batch((pixels[rows], digits.target[rows]), len(rows)) for rows in np.array_split(order, 40)]


model = fastseq.ViT(
    10, image_size=8, patch_size=4, n_channels=1, d_model=64, n_heads=4, n_layers=2, d_ff=128, dropout=0.1
)
plan = fastseq.TrainingPlan(max_epochs=40, schedule="cosine", warmup_steps=100, max_grad=1.0, log_every=400)
fastseq.fit(model, fastseq.AdamW(0.003, weight_decay=0.1), batches, plan)
right = model.predict(pixels[test]).argmax(axis=1) == digits.target[test]
print(f"unseen digits right: {right.mean():.1%}")
