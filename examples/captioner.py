"""Describes pictures in words: a small ViT reads each one, and a text decoder attends to what it saw.

It draws its own pictures, of two coloured shapes, and is scored on ones that it has never seen.
"""

import numpy as np

import fastseq

SIDE = 24
COLOURS = {"red": [1, 0, 0], "green": [0, 1, 0], "blue": [0, 0, 1], "yellow": [1, 1, 0]}
SHAPES = ["square", "disc", "cross"]
WORDS = ["<start>", "<end>", "a", "above", "beside", *COLOURS, *SHAPES]


def draw(count: int, random: np.random.Generator) -> fastseq.Batch:
    pixels = random.normal(0, 0.05, (count, 3, SIDE, SIDE)).astype(np.float32)
    captions = []
    for picture in pixels:
        relation = random.choice(["above", "beside"])
        names = []
        for place in 6, 18:
            colour = random.choice(list(COLOURS))
            shape = random.choice(SHAPES)
            centre = np.array([place, 12] if relation == "above" else [12, place]) + random.integers(-1, 2, 2)
            y, x = abs(np.indices((SIDE, SIDE)) - centre[:, None, None])
            inside = {"square": np.maximum(x, y) < 5, "disc": np.hypot(x, y) < 4.3, "cross": (x * y == 0) & (x + y < 5)}
            picture[:, inside[shape]] += np.array(COLOURS[colour])[:, None]
            names.append(["a", colour, shape])
        captions.append([WORDS.index(word) for word in ["<start>", *names[0], relation, *names[1], "<end>"]])
    return fastseq.Batch((pixels, np.array(captions)), 8 * count)


class Captioner(fastseq.BaseModel):
    def __init__(self, width: int = 64) -> None:
        fresh = fastseq.Fresh(width)
        self.vit = fastseq.ViT(image_size=SIDE, patch_size=6, d_model=width, n_heads=4, n_layers=2, d_ff=2 * width)
        self.words = fastseq.Sequential(fresh.table(len(WORDS)), fastseq.LearnedPositions(fresh.matrix(8, width)))
        self.decoder = fastseq.DecoderStack.create(1, width, 4, 2 * width, dropout=0.0, pre_norm=True)
        self.output = fastseq.OutputLoss(fresh.affine(width, len(WORDS)))

    def forward(self, pixels: np.ndarray, ts: np.ndarray) -> float:
        hs = self.decoder.forward(self.words.forward(ts[:, :-1]), self.vit.encode(pixels))
        return self.output.forward(hs, ts[:, 1:])

    def backward(self, dout: float = 1) -> None:
        dwords, dseen = self.decoder.backward(self.output.backward(dout))
        self.words.backward(dwords)
        self.vit.encode_backward(dseen)

    def describe(self, pixels: np.ndarray) -> np.ndarray:
        seen = self.vit.encode(pixels)
        ts = np.zeros((len(pixels), 1), int)
        for _ in range(8):
            last = self.decoder.forward(self.words.forward(ts), seen)[:, -1]
            ts = np.column_stack([ts, self.output.scores(last).argmax(axis=1)])
        return ts


np.random.seed(0)
model = Captioner()
batches = [draw(32, np.random.default_rng([0, i])) for i in range(200)]
plan = fastseq.TrainingPlan(max_steps=500, schedule="linear", warmup_steps=50, max_grad=1.0, log_every=100)
fastseq.fit(model, fastseq.AdamW(0.003), batches, plan)

pixels, captions = draw(1000, np.random.default_rng(1)).inputs
described = model.describe(pixels)
for ids in described[-5:]:
    print(" ".join(WORDS[i] for i in ids[1:-1]))
print(f"unseen pictures described without a mistake: {(described == captions).all(axis=1).mean():.1%}")
