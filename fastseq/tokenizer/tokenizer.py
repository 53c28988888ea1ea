"""The `Tokenizer` class, which wraps the `tokenizers` package."""

import copy
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.data.lines import checked_lines
from fastseq.extras import require
from fastseq.files import StrPath
from fastseq.io import hub, layout
from fastseq.io.adapters import Adapter
from fastseq.notices import UNKNOWN_TEXT, notify
from fastseq.tokenizer import chat, tokenizer_files
from fastseq.tokenizer.pretrained import SPECIAL_TOKEN_KEYS, TRAINED, WITH_TYPES, chat_templates, read_parts
from fastseq.tokenizer.template import FIRST_TEXT, Aligned, Slot, Text, build_batch, slots_of
from fastseq.tokenizer.untrained import END, KINDS, LARGEST_VOCABULARY, START, Kind, train, untrained

# The BOS and EOS tokens to look for when no config names them.
DEFAULT_BOS_EOS = ("<|endoftext|>", "<|endoftext|>"), ("[CLS]", "[SEP]"), (START, END)
LEARNED = "learned"  # this config key means that the vocabulary was trained by fastseq, not taken from a checkpoint
LINES_AT_ONCE = 2000  # `tokenizers` keeps much more than the ids for each line, so lines are encoded in batches
REPLACEMENT_CHAR = "\ufffd"  # what an incomplete character decodes to
MAX_PENDING_TOKENS = 16  # the most tokens to wait for one that ends on a character boundary
CHARACTERS_PER_TOKEN = 16, 128, 1024  # a long text is cut at each of these in turn, until it gives enough tokens
SPECIAL_ID_KEYS = {"start_id": "bos_token", "end_id": "eos_token", "pad_id": "pad_token", "mask_id": "mask_token"}
Lines = Iterable[str] | Iterable[Sequence[str]]  # texts, or lists of their words


class Tokenizer:
    """Convert text to token ids and back.

    Create one with `Tokenizer.train`, `Tokenizer.load` or `Tokenizer.from_pretrained`. ``len(tokenizer)`` is the size
    of the vocabulary. This class needs the ``text`` extra, and chat templates need the ``hub`` extra.

    Text that spells a special token, such as ``<|im_end|>``, is encoded as ordinary characters unless you pass
    ``special=True``. This differs from ``transformers``, which always reads it as the special token.

    Parameters
    ----------
    inner : tokenizers.Tokenizer
        The tokenizer to wrap, from the ``tokenizers`` package.
    config : dict, optional
        A checkpoint's special tokens and chat template, under the keys of ``tokenizer_config.json``. A vocabulary that
        fastseq trained needs none.

    Attributes
    ----------
    start_id : int
        The id of BOS, or of CLS for an encoder. If the vocabulary has neither, it equals `end_id`.
    end_id : int
        The id of EOS, or of SEP for an encoder.
    pad_id : int or None
        The id of the padding token.
    mask_id : int or None
        The id of the mask token.
    chat_template : str or None
        The Jinja2 template that formats a chat.

    Notes
    -----
    You may assign to any of these attributes, and the new value is saved with the tokenizer.

    Examples
    --------
    >>> tokenizer = fastseq.Tokenizer.train(["you say goodbye and I say hello"], "word")
    >>> ids = tokenizer.encode("you say hello")
    >>> len(ids)
    3
    >>> tokenizer.decode(ids)
    'you say hello'
    """

    def __init__(self, inner: Any, config: Mapping[str, Any] | None = None) -> None:
        inner = tokenizer_files.with_plain_bytes(inner)
        inner.no_truncation()  # some checkpoints turn on truncation and padding
        inner.no_padding()
        self._inner = inner
        self._config: dict[str, Any] = {LEARNED: True} if config is None else dict(config)
        self._lock = threading.RLock()
        self._size = inner.get_vocab_size()
        has_gaps = None in map(inner.id_to_token, range(self._size))  # faster than finding the largest id
        if has_gaps and (last := max(inner.get_vocab().values())) >= self._size:
            raise ValueError(f"the vocabulary has {self._size:,} tokens, but an id of {last:,}")
        self.chat_template: str | None = self._config.get("chat_template")
        self._find_special_tokens()

    def _find_special_tokens(self) -> None:
        added = self._inner.get_added_tokens_decoder()
        self._special_tokens: dict[str, int] = {token.content: i for i, token in added.items() if token.special}
        named = {key: self._inner.token_to_id(text) for key, text in self._config.items() if key in SPECIAL_TOKEN_KEYS}
        ends = [(named.get("bos_token"), named.get("eos_token")), (named.get("cls_token"), named.get("sep_token"))]
        if list(ends[1]) == self._inner.encode("").ids:  # an encoder uses CLS and SEP, even if it names BOS and EOS
            ends.reverse()
        ends += [
            (self._special_tokens[start], self._special_tokens.get(end))
            for start, end in DEFAULT_BOS_EOS
            if start in self._special_tokens
        ]
        start, end = next((pair for pair in ends if pair[1] is not None), (None, None))
        if end is None:
            raise ValueError(f"the vocabulary lacks {START} or {END}, and no config names another EOS token in it")
        self.end_id: int = end
        self.start_id: int = end if start is None else start
        self.pad_id: int | None = named.get("pad_token")
        usual_mask = self._special_tokens.get("[MASK]", self._special_tokens.get("<mask>"))
        self.mask_id: int | None = named.get("mask_token", usual_mask)
        self._found_ids = {name: getattr(self, name) for name in SPECIAL_ID_KEYS}
        byte_ids = {self._inner.token_to_id(f"<0x{byte:02X}>"): byte for byte in range(256)}
        self._byte_values = {i: byte for i, byte in byte_ids.items() if i is not None}
        self._is_unigram = type(self._inner.model).__name__ == "Unigram"
        unknown = "<unk>" if self._is_unigram else getattr(self._inner.model, "unk_token", None)
        self._unknown_id = self._inner.token_to_id(unknown or "")

    @classmethod
    def train(cls, lines: Iterable[str], kind: Kind = "bpe", vocab_size: int = 8000) -> Self:
        """Learn a vocabulary from text.

        BOS is ``<s>`` and EOS is ``</s>``. `encode_padded` puts BOS at the start, and EOS after each text.

        Parameters
        ----------
        lines : iterable of str
        kind : {"bpe", "wordpiece", "word", "char"}, default "bpe"
            "bpe" is byte-level byte-pair encoding, which decodes any text back exactly. The other kinds have one
            unknown token for whatever they have not seen. The ids of "wordpiece" vary from run to run, so save the
            tokenizer with the model.
        vocab_size : int, default 8000
            The most tokens to learn, from 4 to ten million. Even past this limit, "bpe" keeps all 256 bytes and
            "wordpiece" keeps every character.

        Returns
        -------
        Tokenizer
        """
        size = checks.whole_number("vocab_size", vocab_size, 4, LARGEST_VOCABULARY)
        inner, trainer = untrained(checks.choice("kind", kind, KINDS), size)
        train(inner, trainer, checked_lines("lines", lines))
        _set_template(inner, inner.token_to_id(START), inner.token_to_id(END))
        return cls(inner)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Load a tokenizer from the JSON file at `path`, as written by `save`."""
        return cls._checked_from(path, *tokenizer_files.read(path))

    @classmethod
    def _checked_from(cls, source: StrPath, inner: Any, config: Any) -> Self:
        try:
            return cls(inner) if config is None else cls(inner, config)
        except Exception as error:  # `tokenizers` raises plain Exception
            raise ValueError(f"{source} cannot be loaded as a tokenizer: {error}") from None

    @classmethod
    def from_pretrained(cls, name_or_folder: StrPath | hub.ModelFiles, *, revision: str | None = None) -> Self:
        """Load the tokenizer of a checkpoint.

        It gives the same ids as ``AutoTokenizer`` in ``transformers`` 5, apart from the differences noted here and the
        handling of special tokens in text.

        Parameters
        ----------
        name_or_folder : str or path
            A Hugging Face name, or the folder of a model or an adapter.
        revision : str, optional
            A branch, tag or commit on the hub.

        Returns
        -------
        Tokenizer

        Notes
        -----
        As in ``transformers``, the tokenizer class that the config names overrides ``tokenizer.json``. For example,
        SmolLM2 splits the spaces before a digit as GPT-2 does. Unlike in ``transformers``, the config's
        ``add_bos_token`` and ``add_eos_token`` override that file too.

        A special token that the config names but the vocabulary lacks is left out. A SentencePiece model needs its
        ``tokenizer.json``.
        """
        files: Any = name_or_folder
        if not isinstance(files, hub.ModelFiles):
            files = hub.ModelFiles(files, revision)
        model_config = files.json(layout.CONFIG)
        own_template = chat_templates(files, {})["chat_template"]
        if files.find(layout.ADAPTER_CONFIG) and not files.json(layout.TOKENIZER_CONFIG).get("tokenizer_class"):
            base = Adapter(files).base_files()  # whose model type decides the class
            model_config = model_config or base.json(layout.CONFIG)
            files = files if any(map(files.find, layout.VOCABULARIES)) else base
        if tokenizer_files.stands_alone(files, model_config):
            tokenizer = cls.load(files.get(layout.TOKENIZER))
        else:
            tokenizer = cls._checked_from(files.name, *read_parts(files, model_config))
        tokenizer.chat_template = own_template or tokenizer.chat_template
        return tokenizer

    def _whole_config(self) -> dict[str, Any]:
        special_tokens = {"bos_token": self.start_id, "eos_token": self.end_id, "mask_token": self.mask_id}
        found = {key: self._inner.id_to_token(i) for key, i in special_tokens.items() if i is not None}
        named = {"eos_token", "sep_token"} & set(self._config)
        return ({} if named else found) | self._assigned_config()

    def _assigned_config(self) -> dict[str, Any]:
        """Returns the config, updated with any special token ids and chat template assigned since loading."""
        config = self._config | {"chat_template": self.chat_template}
        last = len(self) - 1
        for name, key in SPECIAL_ID_KEYS.items():
            if (i := getattr(self, name)) != self._found_ids[name]:
                config[key] = None if i is None else self._inner.id_to_token(checks.whole_number(name, i, 0, last))
        if self.start_id != self.end_id and ("bos_token" in config) != ("eos_token" in config):
            config["bos_token"] = self._inner.id_to_token(self.start_id)
            config["eos_token"] = self._inner.id_to_token(self.end_id)
        return {key: value for key, value in config.items() if value is not None}

    def save(self, path: StrPath) -> None:
        """Save the tokenizer to one file at `path`, in the JSON format of the ``tokenizers`` package.

        A checkpoint's special tokens and chat template are stored under the key ``model.fastseq_config`` (version 1),
        which that package ignores.
        """
        is_plain = self._assigned_config() == {LEARNED: True}
        with self._lock:
            tokenizer_files.write(Path(path), self._inner, None if is_plain else self._whole_config())

    def save_pretrained(self, folder: StrPath) -> None:
        """Write the tokenizer to `folder`, in files that give the same ids in ``transformers`` and in fastseq."""
        self._export(folder, {})

    def _export(self, folder: StrPath, changes: Mapping[str, object]) -> None:
        with self._lock:
            inner = self._inner
            config = self._whole_config() | {key: value for key, value in changes.items() if value is not None}
            if config.pop(LEARNED, False):  # write out the padding and template that `encode_padded` assumes
                config[TRAINED] = True
                config.setdefault("pad_token", inner.id_to_token(0))
                if inner.post_processor is None:
                    inner = copy.deepcopy(inner)
                    _set_template(inner, self.start_id, self.end_id)
                if self._slots(2)[-1].id < FIRST_TEXT:
                    config["model_input_names"] = WITH_TYPES
            tokenizer_files.export(folder, inner, config)

    def add_tokens(self, tokens: Iterable[str], *, special: bool = False) -> list[int]:
        """Add tokens to the vocabulary, and return their ids.

        Afterwards, call ``model.grow_vocabulary(len(tokenizer))`` to give the model embeddings for them.

        Parameters
        ----------
        tokens : list of str
            A token that is already in the vocabulary keeps its id, so ordinary text may still encode to it.
        special : bool, default False
            Add them as special tokens, which are matched in text only when it is encoded with ``special=True``.

        Returns
        -------
        list of int
        """
        tokens = checked_lines("tokens", tokens)
        if "" in tokens:
            raise ValueError("tokens holds an empty string")
        with self._lock:
            self._config = self._assigned_config()
            if checks.flag("special", special):
                self._inner.add_special_tokens(tokens)
            else:
                self._inner.add_tokens([token for token in tokens if token not in self._special_tokens])
            self._size = self._inner.get_vocab_size()
            self._find_special_tokens()
            return list(map(self._inner.token_to_id, tokens))

    @contextmanager
    def _encoder(self, special: bool, pre_tokenizer: Any = None) -> Iterator[Any]:
        """Yields the inner tokenizer, configured for one call. `pre_tokenizer` temporarily replaces its own."""
        checks.flag("special", special)
        with self._lock:
            inner = self._inner
            original = inner.pre_tokenizer
            if self._is_unigram and not special:
                pre_tokenizer = _splitting_special_tokens(self._special_tokens, pre_tokenizer or original)
            inner.encode_special_tokens = not special
            try:
                if pre_tokenizer is not None:
                    inner.pre_tokenizer = pre_tokenizer
                yield inner
            except Exception as error:  # `tokenizers` raises plain Exception
                raise ValueError(f"the tokenizer is damaged: {error}") from None
            finally:
                if pre_tokenizer is not None:
                    inner.pre_tokenizer = original

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """Return the token ids of a text, without adding BOS, EOS or any other special token.

        Parameters
        ----------
        text : str
        special : bool, default False
            Read text that spells a special token as that token.

        Returns
        -------
        list of int
        """
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}; encode_batch takes a list")
        return self._encoded([text], special)[0]

    def encode_batch(self, lines: Iterable[str], *, special: bool = False) -> list[list[int]]:
        """Return a list of ids for each string in `lines`, as `encode` gives them, without padding."""
        return [text.ids for text in self._texts(checked_lines("lines", lines), special, aligned=False)]

    def _encoded(self, lines: list[str], special: bool) -> list[list[int]]:
        """Passes `special` only when it is set, since a subclass's `encode_batch` may not accept it."""
        return self.encode_batch(lines) if special is False else self.encode_batch(lines, special=special)

    def _encoded_prompts(self, lines: list[str], special: bool) -> list[list[int]]:
        encoded = self._encoded(lines, special)
        notify(sum(self._unknown_id in ids for ids in encoded), "text", UNKNOWN_TEXT)
        return encoded

    def _special_token_in(self, text: str) -> str | None:
        return next((x for x, i in self._special_tokens.items() if x in text and i != self._unknown_id), None)

    def _truncated(self, lines: list[str], max_length: int) -> Iterator[tuple[list[int], bool]]:
        """Yields the ids of `encode_padded` for each line, and whether it was cut. Only what is needed is tokenized."""
        slots = [slot.id for slot in self._slots(1)]
        room = checks.whole_number("max_length", max_length, len(slots)) - len(slots) + 1
        place = slots.index(FIRST_TEXT)
        from_end = self._config.get("truncation_side") == "left"

        def kept(items: Any, count: int) -> Any:
            return items[-count:] if from_end else items[:count]

        first, *later = (max(room, 64) * count for count in CHARACTERS_PER_TOKEN)
        for start in range(0, len(lines), LINES_AT_ONCE // 8):
            some = lines[start : start + LINES_AT_ONCE // 8]
            for line, ids in zip(some, self._encoded([kept(line, first) for line in some], False), strict=True):
                size = first
                for larger in later:
                    if len(line) > size and len(ids) < room + 128:  # tokens near the cut may differ from the real ones
                        ids = self.encode(kept(line, size := larger))
                yield slots[:place] + kept(ids, room) + slots[place + 1 :], len(ids) > room or len(line) > size

    def _continued(self, texts: list[str], special: bool, after_special: bool = False) -> list[list[int]]:
        """Encodes texts that continue an earlier one. Some vocabularies add a space only at the very start."""
        with self._lock:
            original = self._inner.pre_tokenizer
            if type(self._inner.normalizer).__name__ == "Prepend":
                texts = [text.removeprefix(" ") if text != " " else text for text in texts]
            scheme = getattr(original, "prepend_scheme", None)
            if scheme != "first" and (scheme != "always" or original.split or after_special):
                return self._encoded(texts, special)
            with self._encoder(special, type(original)(original.replacement, "never", original.split)) as inner:
                return [found.ids for found in inner.encode_batch_fast(texts, add_special_tokens=False)]

    def _spaces_before(self, lines: list[list[str]], special: bool) -> list[list[int]]:
        """Returns 1 for each pre-split word that needs a leading space, as when tokens include that space, else 0."""
        needs_spaces = self.encode("a a") != 2 * self.encode("a")
        added = self._inner.get_added_tokens_decoder().values()
        whole = tuple(token.content for token in added if special or not token.special)
        return [[int(needs_spaces and bool(word) and not word.startswith(whole)) for word in words] for words in lines]

    def _texts(self, lines: list[Any], special: bool, aligned: bool) -> list[Text]:
        are_words = bool(lines) and not isinstance(lines[0], str)
        spaces = self._spaces_before(lines, special) if are_words else None
        if spaces:
            lines = [[" " * n + x for n, x in zip(*line, strict=True)] for line in zip(spaces, lines, strict=True)]
        texts: list[Text] = []
        with self._encoder(special) as inner:
            encode = inner.encode_batch if aligned else inner.encode_batch_fast
            for start in range(0, len(lines), LINES_AT_ONCE):
                for found in encode(lines[start : start + LINES_AT_ONCE], are_words, add_special_tokens=False):
                    shifts = spaces[len(texts)] if spaces else None
                    texts.append(_aligned(found, shifts) if aligned else Text(found.ids))
        return texts

    def _slots(self, texts: int) -> list[Slot]:
        with self._encoder(False) as inner:
            if LEARNED not in self._config or inner.post_processor is not None:
                return slots_of(inner, texts)
        pair = [Slot(FIRST_TEXT + 1, 1), Slot(self.end_id, 1)] if texts > 1 else []
        return [Slot(self.start_id, 0), Slot(FIRST_TEXT, 0), Slot(self.end_id, 0), *pair]

    def _batch(
        self, lines: Lines, pairs: Lines | None, max_length: int | None, special: bool, aligned: bool
    ) -> Aligned:
        sides = [_checked_texts("lines", lines), *([] if pairs is None else [_checked_texts("pairs", pairs)])]
        if len(sides[0]) != len(sides[-1]):
            raise ValueError(f"there are {len(sides[0]):,} lines but {len(sides[-1]):,} pairs")
        slots = self._slots(len(sides))
        n_special = len(slots) - len(sides)
        longest = sys.maxsize if max_length is None else checks.whole_number("max_length", max_length, n_special)
        examples = list(zip(*(self._texts(side, special, aligned) for side in sides), strict=True))
        cut_start = self._config.get("truncation_side") == "left"
        return build_batch(examples, slots, longest - n_special, self.pad_id or 0, cut_start)

    def encode_padded(
        self, lines: Lines, pairs: Lines | None = None, max_length: int | None = None, *, special: bool = False
    ) -> tuple[Array, Array, Array]:
        """Encode texts, or pairs of texts, as a padded batch for an encoder such as `Bert`.

        The special tokens that the model expects, such as CLS and SEP, are added.

        Parameters
        ----------
        lines : list of str, or list of list of str
            The N texts. For tagging, each may be a list of words. If the vocabulary joins a space to the word after it,
            as RoBERTa's does, every word gets that space, as with ``add_prefix_space=True`` in ``transformers``.
        pairs : list of str, or list of list of str, optional
            The second text of each example.
        max_length : int, optional
            Truncate each example to this many tokens, including the special ones. The longer text of a pair is
            truncated first.
        special : bool, default False
            Read text that spells a special token, such as ``[MASK]``, as that token.

        Returns
        -------
        ids : int array of shape (N, T)
            Padded on the right with `pad_id`, or with 0 if there is none.
        mask : bool array of shape (N, T)
            True at the real tokens.
        type_ids : int array of shape (N, T)
            The segment of each token, as the model's template numbers them.
        """
        batch = self._batch(lines, pairs, max_length, special, aligned=False)
        return batch.ids, batch.mask, batch.type_ids

    def encode_aligned(
        self, lines: Lines, pairs: Lines | None = None, max_length: int | None = None, *, special: bool = False
    ) -> Aligned:
        """Encode as `encode_padded` does, and also return where each token came from.

        Use this to carry labels from words or characters to tokens.

        Parameters
        ----------
        lines, pairs, max_length, special
            As for `encode_padded`.

        Returns
        -------
        ids, mask, type_ids : arrays of shape (N, T)
            As for `encode_padded`. The result is a named tuple of these six fields.
        offsets : int array of shape (N, T, 2)
            Each token's start and end, in characters. For a list of words, they count from the start of the word. They
            are 0 at added special tokens and padding.
        word_ids : int array of shape (N, T)
            The index of each token's word in its text, or -1 at added special tokens and padding.
        text_ids : int array of shape (N, T)
            0 for a token from `lines`, 1 for a token from `pairs`, or -1 at added special tokens and padding.
        """
        return self._batch(lines, pairs, max_length, special, aligned=True)

    def format_chat(self, messages: chat.Messages, *, add_generation_prompt: bool = False, **variables: Any) -> str:
        """Return a chat as the text that `chat_template` makes of it.

        The template runs in Jinja2's sandbox.

        Parameters
        ----------
        messages, add_generation_prompt, **variables
            As for `encode_chat`.

        Returns
        -------
        str
        """
        special_tokens = {key: text for key, text in self._whole_config().items() if key in SPECIAL_TOKEN_KEYS}
        special_tokens |= self._config.get("extra_special_tokens", {})
        given = {"messages": chat.checked_messages(messages), "add_generation_prompt": add_generation_prompt}
        if variables.get("continue_final_message"):
            raise ValueError("continue_final_message is not supported; add the answer's start to the prompt's ids")
        return chat.render(self._template_for(variables), special_tokens | variables | given)

    def _template_for(self, variables: Mapping[str, Any]) -> str | None:
        return (
            variables.get("tools") and self._config.get("named_templates", {}).get("tool_use")
        ) or self.chat_template

    def encode_chat(
        self, messages: chat.Messages, *, add_generation_prompt: bool = False, special: bool = False, **variables: Any
    ) -> list[int]:
        """Format a chat with `chat_template`, and return its token ids.

        Parameters
        ----------
        messages : list of dict
            Each has a "role" and a "content". In a message with "tool_calls", a null content becomes an empty string,
            and arguments that are given as JSON text are parsed.
        add_generation_prompt : bool, default False
            End with the tokens that begin the assistant's answer.
        special : bool, default False
            Read special tokens that are spelled inside a message as those tokens. The template's own special tokens are
            always special.
        **variables
            Passed to the template, such as `tools`, a list of JSON schemas. With `tools`, a checkpoint's template named
            "tool_use" is used if there is one.

        Returns
        -------
        list of int

        Raises
        ------
        ValueError
            If there is no chat template, or if it fails on these messages.
        """
        given = {"messages": chat.checked_messages(messages), **variables}
        given, guard = chat.guarded(given, () if special else self._special_tokens, self.chat_template)
        text = self.format_chat(add_generation_prompt=add_generation_prompt, **given)
        text = chat.with_plain_guard(text, guard)
        if guard not in text:
            return self.encode(text, special=True)
        (whole,) = self._texts(checked_lines("messages", [text]), special=True, aligned=True)
        assert whole.offsets is not None
        is_special = np.isin(whole.ids, [i for i in self._special_tokens.values() if i != self._unknown_id])
        ids = []
        for are_special, group in groupby(range(len(whole.ids)), is_special.__getitem__):
            first, *_, last = 2 * list(group)
            start = whole.offsets[first - 1][1] if first else 0
            between = text[start : whole.offsets[last + 1][0] if last + 1 < len(whole.ids) else None]
            if guard in between and not are_special:
                plain = [between.replace(guard, "")]
                ids += (self._continued(plain, False, after_special=True) if first else self._encoded(plain, False))[0]
            else:
                ids += whole.ids[first : last + 1]
        return ids

    def _is_trained(self) -> bool:
        return LEARNED in self._config or TRAINED in self._config

    def _unseen_special_ids(self) -> list[int]:
        """Returns BOS and EOS if fastseq trained the vocabulary, since plain training text never contains them."""
        return [self.start_id, self.end_id] if self._is_trained() and self.start_id != self.end_id else []

    def _prompt_prefix_ids(self) -> list[int]:
        """Returns the ids that the template puts before a text, or [] if it also appends some, as an encoder's does."""
        *before, last = self._slots(1)
        return [slot.id for slot in before] if last.id == FIRST_TEXT else []

    def _for_prompts(self) -> "Tokenizer":
        """Returns this tokenizer, or a copy without the template if that template is never applied to prompts."""
        if self._slots(1)[-1].id == FIRST_TEXT:
            return self
        clone = copy.deepcopy(self)
        clone._inner.post_processor = None
        clone._config |= {TRAINED: True} if clone._config.pop(LEARNED, None) else {}
        return clone

    def _checked(self, ids: ArrayLike) -> list[int]:
        ids = checks.integers("ids", ids, ("T",))
        if (bad := checks.outlier(ids, 0, len(self))) is not None:
            raise IndexError(f"ids holds {bad}, but the vocabulary has {len(self)} tokens")
        return ids.tolist()

    def decode(self, ids: ArrayLike) -> str:
        """Return the text of `ids` (T,), leaving out `start_id` and `end_id`.

        Padding and other special tokens are kept, so decode a sequence from a padded batch as ``ids[i][mask[i]]``.
        Spaces are never removed, whatever the checkpoint's ``clean_up_tokenization_spaces`` says.
        """
        kept = [i for i in self._checked(ids) if i not in (self.start_id, self.end_id)]
        return self._inner.decode(kept, skip_special_tokens=False)

    def _decode_with_special(self, ids: ArrayLike) -> str:
        return self._inner.decode(self._checked(ids), skip_special_tokens=False)

    def pieces(self, ids: ArrayLike) -> list[str]:
        """Return a readable label for each of `ids` (T,), such as for `plot_attention`.

        If several tokens make up one character, they are labelled "猫 1/3", "猫 2/3" and so on.
        """
        labels: list[str] = []
        held: list[int] = []
        for token in self._checked(ids):
            held.append(token)
            if REPLACEMENT_CHAR not in (text := self._inner.decode(held, skip_special_tokens=False)):
                labels += [text] if len(held) == 1 else [f"{text} {i + 1}/{len(held)}" for i in range(len(held))]
                held = []
            elif not text.endswith(REPLACEMENT_CHAR) or len(held) > MAX_PENDING_TOKENS:  # it will never be completed
                labels += map(self._inner.id_to_token, held)
                held = []
        return labels + list(map(self._inner.id_to_token, held))

    def _without_stray_bytes(self, ids: Sequence[int]) -> list[int]:
        """Drops byte tokens that form no character, which would turn all the bytes beside them into U+FFFD."""
        kept: list[int] = []
        for are_bytes, group in groupby(ids, self._byte_values.__contains__):
            if are_bytes:
                whole = bytes(map(self._byte_values.__getitem__, group)).decode(errors="ignore").encode()
                kept += (self._inner.token_to_id(f"<0x{byte:02X}>") for byte in whole)
            else:
                kept += group
        return kept

    def __len__(self) -> int:
        return self._size

    def __reduce__(self) -> tuple[Any, ...]:
        config = self._assigned_config()
        return type(self), (self._inner,) if config == {LEARNED: True} else (self._inner, config)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self._inner.model).__name__}, {len(self)} tokens)"


def _set_template(inner: Any, start_id: int, end_id: int) -> None:
    special_tokens = [(inner.id_to_token(i), i) for i in (end_id, start_id)]
    inner.post_processor = require("tokenizers").processors.BertProcessing(*special_tokens)


def _splitting_special_tokens(special_tokens: Iterable[str], pre_tokenizer: Any) -> Any:
    """Splits text after each special token's first character, or a unigram model would match it like any token."""
    lib = require("tokenizers")
    starts = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in special_tokens)
    inside = lib.pre_tokenizers.Split(lib.Regex(starts), "merged_with_previous")
    return lib.pre_tokenizers.Sequence([inside] if pre_tokenizer is None else [pre_tokenizer, inside])


def _checked_texts(name: str, lines: Lines) -> list[Any]:
    given: Any = list(lines) if isinstance(lines, Iterable) and not isinstance(lines, str | bytes) else lines
    if isinstance(given, list) and given and isinstance(given[0], list | tuple):
        if isinstance(given[0], tuple):  # transformers would read a tuple as a pair
            raise TypeError(f"{name}[0] is a tuple; give words as a list, and the second text of each pair in `pairs`")
        return [checked_lines(f"{name}[{i}]", words) for i, words in enumerate(given)]
    return checked_lines(name, given)


def _aligned(found: Any, spaces: list[int] | None) -> Text:
    """Extracts the offsets and word ids. `spaces` counts the characters that were added before each word."""
    word_ids = [-1 if word is None else word for word in found.word_ids]
    shifts = [spaces[word] if spaces else 0 for word in word_ids]
    offsets = [(max(start - n, 0), max(end - n, 0)) for (start, end), n in zip(found.offsets, shifts, strict=True)]
    return Text(found.ids, offsets, word_ids)
