"""The demo's task: stories whose last words repeat their first, which only a model with memory can finish."""

import copy
import itertools
import statistics
import time

import numpy as np

from fastseq import backends
from fastseq.book.trainer import RnnlmTrainer, train_step
from fastseq.models.rnnlm import Rnnlm
from fastseq.optim.optimizers import Adam

ANIMALS = ["bear", "cat", "crow", "dog", "fox", "frog", "goat", "hare", "mole", "mouse", "owl", "wolf"]
THINGS = ["ball", "bell", "book", "coin", "cup", "drum", "flag", "hat", "key", "lamp", "ring", "shoe"]
SYLLABLES = [consonant + vowel for consonant in "kmn" for vowel in "aeiou"][:13]
TOWNS = ["".join(parts).title() for parts in itertools.product(SYLLABLES, repeat=3)]  # the bulk of the vocabulary
STORY = "in {town} the {animal} hid a {thing} . namely : {animal} {thing}"
ENDING_WORDS = 2
BATCH_SIZE, TIME_SIZE, MAX_GRAD = 20, 35, 1.0


class Task:
    """Generates the stories from NumPy's global stream, and holds a model for them."""

    def __init__(self, training_stories: int = 12000, held_out_stories: int = 500) -> None:
        choices = len(ANIMALS), len(THINGS), len(TOWNS)
        picks = np.random.permutation(np.prod(choices))[: training_stories + held_out_stories]  # all distinct
        stories = [
            STORY.format(animal=ANIMALS[animal], thing=THINGS[thing], town=TOWNS[town]).split()
            for animal, thing, town in zip(*np.unravel_index(picks, choices), strict=True)
        ]
        self.words, ids = np.unique(stories, return_inverse=True)
        self.held_out, self.held_out_ids = stories[:held_out_stories], ids[:held_out_stories]
        self.corpus = ids[held_out_stories:].ravel()
        self.model = Rnnlm(len(self.words), 64, 100)
        # Distinct words and known frequencies from the start, so that the few steps go into learning to remember.
        self.model.layers[0].params[0] *= 30
        self.model.layers[-1].params[1] += np.log(np.bincount(self.corpus, minlength=len(self.words)) + 1)

    def train(self, epochs: int) -> None:
        self.model.reset_state()
        trainer = RnnlmTrainer(self.model, Adam(0.005))
        trainer.fit(self.corpus[:-1], self.corpus[1:], epochs, BATCH_SIZE, TIME_SIZE, MAX_GRAD, eval_interval=120)

    def endings(self) -> list[list[str]]:
        """The likeliest last words of each held-out story."""
        self.model.reset_state()
        ids, chosen = self.held_out_ids[:, :-ENDING_WORDS], []
        for _ in range(ENDING_WORDS):
            ids = self.model.predict(ids)[:, -1:].argmax(axis=2)
            chosen.append(ids)
        return self.words[np.hstack(chosen)].tolist()

    def recall(self) -> float:
        pairs = zip(self.held_out, self.endings(), strict=True)
        return statistics.mean(story[-ENDING_WORDS:] == ending for story, ending in pairs)

    def seconds_per_step(self, reference: bool, steps: int = 40) -> float:
        """The median time of a training step on one backend, taken on a copy of the model."""
        trainer, times = RnnlmTrainer(copy.deepcopy(self.model), Adam(0.005)), []
        trainer.model.reset_state()
        with backends.using_reference(reference):
            for _ in range(steps):
                batch = trainer.get_batch(self.corpus[:-1], self.corpus[1:], BATCH_SIZE, TIME_SIZE)
                started = time.perf_counter()
                train_step(trainer.model, trainer.optimizer, *batch, MAX_GRAD)
                times.append(time.perf_counter() - started)
        return statistics.median(times)
