"""`Tagger`, which labels words, and joins them into spans such as named entities."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.data.batches import Ragged, in_chunks
from fastseq.data.examples import Example
from fastseq.data.labelled import Classes
from fastseq.data.lines import checked_lines
from fastseq.data.records import Rows, read_records, with_first
from fastseq.data.tags import OUTSIDE, find_tag_columns, spans_of, tag_columns
from fastseq.extras import require
from fastseq.layers.modes import inferring
from fastseq.notices import UNKNOWN_TEXT, adding_up_notices, notify
from fastseq.tasks.base import ENCODER, Task
from fastseq.tasks.classification.classifier import log_softmax
from fastseq.tasks.encoding import LINES_AT_ONCE, batches_by_length, class_names, length_limit, special_ids_around
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.report import as_text


class Span(NamedTuple):
    label: str
    text: str
    start: int  # in characters
    end: int
    probability: float  # the mean of its words'


class SpanScore(NamedTuple):
    loss: float  # per word
    precision: float
    recall: float
    f1: float
    accuracy: float  # of the words' tags
    rows: int

    def __str__(self) -> str:
        spans = f"span F1 {self.f1:.2%}, precision {self.precision:.2%}, recall {self.recall:.2%}"
        return f"loss {as_text(self.loss, 4)}, {spans}, word accuracy {self.accuracy:.2%}, over {self.rows:,} examples"


class Sentence(NamedTuple):
    windows: list[Example]  # each fits the model, and its `loss_mask` marks the first token of each word
    words: list[int]  # the indices of the words that have a token


@cache
def _word_splitter() -> Any:
    """Splits a text as BERT does: at whitespace, and around each punctuation mark and each Chinese character."""
    lib = require("tokenizers")
    han = lib.pre_tokenizers.Split(lib.Regex(r"\p{Han}"), "isolated")
    return lib.pre_tokenizers.Sequence([lib.pre_tokenizers.BertPreTokenizer(), han])


class Tagger(Task):
    """Find labelled spans of words, such as named entities, with an encoder that labels each token.

    Open one with `Tagger.load`, or train one with `finetune`. A word gets the tag of its first token. See
    :doc:`/docs/finetuning_tasks`.

    Parameters
    ----------
    model : EncoderModel
        An encoder with ``head="token"``, such as a `Bert`.
    tokenizer : Tokenizer

    Attributes
    ----------
    model : EncoderModel
    tokenizer : Tokenizer
    max_length : int
        A longer text is split between words into parts of this many tokens, with a `TextWarning`.

    See Also
    --------
    Classifier : Label whole texts.
    """

    _kind = ENCODER

    def __init__(self, model: Any, tokenizer: Tokenizer) -> None:
        super().__init__(model, tokenizer)
        if getattr(model, "head", None) != "token":
            raise ValueError(f"this {type(model).__name__} has no head that labels tokens; `finetune` trains one")
        self.max_length = length_limit(model, tokenizer)

    @property
    def labels(self) -> list[str]:
        """The names of the tags, in order, such as ``O``, ``B-PER`` and ``I-PER``."""
        return class_names(self._model)

    def _stage(self, staging: Path, **config: object) -> None:
        """With a byte-level vocabulary, every word here begins with a space. The saved tokenizer must add it too."""
        tokenizer = copy.deepcopy(self.tokenizer)
        splitter = tokenizer._inner.pre_tokenizer
        if is_byte_level := type(splitter).__name__ == "ByteLevel":
            splitter.add_prefix_space = True
        spacing = {"add_prefix_space": True} if is_byte_level else {}
        Task(self._model, tokenizer)._stage(staging, model_max_length=self.max_length, **spacing)

    def _sentences(self, texts: list[list[str]], places: Sequence[str] = ()) -> Iterator[Sentence]:
        before, after = special_ids_around(self.tokenizer)
        room = max(self.max_length - len(before) - len(after), 1)
        for n, (ids, _, word_ids) in enumerate(self.tokenizer._texts(texts, False, aligned=True)):
            assert word_ids is not None
            place = places[n] if places else ""
            parts: list[list[list[int]]] = []  # the tokens of each word of each window
            words = []
            length = 0
            for word, positions in groupby(range(len(ids)), word_ids.__getitem__):
                tokens = [ids[i] for i in positions][:room]
                if not parts or length + len(tokens) > room:
                    parts.append([])
                    length = 0
                parts[-1].append(tokens)
                words.append(word)
                length += len(tokens)
            notify(len(ids) > room, "text", f"split into parts of {self.max_length:,} tokens", place)
            notify(self.tokenizer._unknown_id in ids, "text", UNKNOWN_TEXT, place)
            yield Sentence([_window(before, part, after, place) for part in parts], words)

    def _log_probabilities(self, windows: Sequence[Example]) -> list[Array]:
        """Returns (words, tags) for each window."""
        sequences = Ragged("windows", (window.ids.tolist() for window in windows))
        found = {}
        with inferring(self._model):
            for indices in batches_by_length(sequences):
                ids = sequences.padded(indices)
                for i, logits in zip(indices, to_cpu(self._model.predict(ids, ids >= 0)), strict=True):
                    found[i] = log_softmax(logits[np.flatnonzero(windows[i].loss_mask)])
        return [found[i] for i in range(len(windows))]

    def _by_word(self, texts: list[list[str]], places: Sequence[str] = ()) -> Iterator[tuple[list[int], Array]]:
        """Yields the indices of each text's words that have a token, and their log-probabilities (words, tags)."""
        nothing = np.empty((0, len(self.labels)))
        for start in range(0, len(texts), LINES_AT_ONCE):
            some = slice(start, start + LINES_AT_ONCE)
            sentences = list(self._sentences(texts[some], places[some]))
            found = iter(self._log_probabilities([window for windows, _ in sentences for window in windows]))
            for windows, words in sentences:
                yield words, np.concatenate([nothing, *(next(found) for _ in windows)])

    def _tags(self, count: int, words: list[int], log_p: Array) -> list[str]:
        """A word with no token, such as an invisible character, is outside every span."""
        labels = self.labels
        tag_of = dict(zip(words, log_p.argmax(axis=1).tolist(), strict=True))
        return [labels[tag_of[i]] if i in tag_of else OUTSIDE for i in range(count)]

    def tag_words(self, sentences: Iterable[Iterable[str]]) -> list[list[str]]:
        """Return the tag of each word, for sentences that are lists of words."""
        texts = [checked_lines(f"sentences[{i}]", words) for i, words in enumerate(sentences)]
        with adding_up_notices():
            return [self._tags(len(text), *found) for text, found in zip(texts, self._by_word(texts), strict=True)]

    def tag(self, lines: Iterable[str]) -> list[list[Span]]:
        """Return a list of the spans in each text.

        Each is a named tuple ``(label, text, start, end, probability)``, where ``text`` is ``line[start:end]``. A text
        is split into words at whitespace, at punctuation, and around each Chinese character.
        """
        labels = self.labels
        results = []
        with adding_up_notices():
            for chunk in in_chunks(checked_lines("lines", lines), LINES_AT_ONCE):
                pieces = [_word_splitter().pre_tokenize_str(line) for line in chunk]  # each word, with its offsets
                found = self._by_word([[word for word, _ in some] for some in pieces])
                for line, some, (words, log_p) in zip(chunk, pieces, found, strict=True):
                    spans = []
                    for label, first, end in spans_of([labels[i] for i in log_p.argmax(axis=1)], OUTSIDE in labels):
                        _, (start, _) = some[words[first]]
                        _, (_, stop) = some[words[end - 1]]
                        probability = float(np.exp(log_p[first:end].max(axis=1)).mean())
                        spans.append(Span(label, line[start:stop], start, stop, probability))
                    results.append(spans)
        return results

    def _score(self, sentences: Iterable[tuple[list[int], list[int], Array]]) -> SpanScore:
        """Each sentence has the true class of every word, and then what `_by_word` yields."""
        labels = self.labels
        totals = np.zeros(7)
        for true, words, log_p in sentences:
            tags = [labels[i] for i in true]
            predicted = self._tags(len(true), words, log_p)
            true_spans, found_spans = (set(spans_of(x, OUTSIDE in labels)) for x in (tags, predicted))
            loss = -log_p[np.arange(len(words)), [true[i] for i in words]].sum()
            right = sum(tags[i] == predicted[i] for i in words)
            totals += loss, right, len(words), len(true_spans & found_spans), len(true_spans), len(found_spans), 1
        loss = float(totals[0])
        right, count, hits, wanted, found, rows = map(int, totals[1:])
        if not count:
            raise ValueError("the examples have no words")
        f1 = 2 * hits / max(wanted + found, 1)
        return SpanScore(loss / count, hits / max(found, 1), hits / max(wanted, 1), f1, right / count, rows)

    def evaluate(
        self,
        rows: Rows,
        encoding: str = "utf-8",
        *,
        text_column: str | None = None,
        label_column: str | None = None,
        tag_names: Sequence[str] | None = None,
    ) -> SpanScore:
        """Measure the span F1 on tagged sentences. A span is right if its label and both of its ends are.

        Parameters
        ----------
        rows : str, path or iterable of dict
            The examples, in a format that `finetune` reads. Every tag must be one of `labels`.
        encoding : str, default "utf-8"
            The encoding of the file.
        text_column, label_column : str, optional
            The columns of the words and of the tags. By default, they are those used in fine-tuning, or the usual ones.
        tag_names : list of str, optional
            The name of each tag, if the examples give them as numbers. The default is the list used in fine-tuning.

        Returns
        -------
        named tuple
            It has the mean `loss` per word, the `precision`, `recall` and `f1` of the spans, the `accuracy` of the
            words' tags, and the number of examples, `rows`.
        """
        first, all_records = with_first(read_records(rows, encoding))
        tuned = self._saved.get("data", {})
        named = text_column or tuned.get("text_column"), label_column or tuned.get("label_column")
        columns = find_tag_columns(first, *named) or tag_columns(first, text_column, label_column)
        classes = Classes(self.labels)

        def sentences() -> Iterator[tuple[list[int], list[int], Array]]:
            for records in in_chunks(all_records, LINES_AT_ONCE):
                read = [columns.read(record, tag_names or tuned.get("tag_names")) for record in records]
                found = self._by_word([words for words, _ in read], [record.place for record in records])
                for record, (_, tags), (words, log_p) in zip(records, read, found, strict=True):
                    yield [classes.id_of(record, tag) for tag in tags], words, log_p

        with adding_up_notices():
            return self._score(sentences())


def _window(before: list[int], words: list[list[int]], after: list[int], place: str) -> Example:
    ids = [*before, *(token for tokens in words for token in tokens), *after]
    is_first = np.zeros(len(ids), bool)
    is_first[np.cumsum([len(before), *map(len, words[:-1])])] = True
    return Example(np.array(ids, np.int32), is_first, place)
