"""Builds each kind of trainable tokenizer, and runs its training."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, Literal, get_args

from fastseq.extras import require

Kind = Literal["bpe", "wordpiece", "word", "char"]
KINDS: tuple[Kind, ...] = get_args(Kind)
# Every kind splits text at punctuation, so ordinary text never encodes to one of these tokens.
START, END, UNKNOWN = "<s>", "</s>", "<unk>"
LARGEST_VOCABULARY = 10_000_000
# Bytes of text to learn merges from. A trainer stores every distinct word, and unsegmented text repeats few.
MERGES_SAMPLE = 8 << 20
# Merges stay within a run of letters, digits or symbols (with any leading space), or of whitespace. Runs are limited in
# length because they could be endless in unsegmented text, and training time is quadratic in their length.
RUNS = r" ?[\p{L}\p{M}]{1,40}| ?\p{N}{1,40}| ?[^\s\p{L}\p{M}\p{N}]{1,40}|\s{1,40}(?!\S)|\s"


def untrained(kind: Kind, vocab_size: int) -> tuple[Any, Any]:
    """Returns an untrained tokenizer and its trainer."""
    lib = require("tokenizers")
    pre_tokenizers, decoders, trainers = lib.pre_tokenizers, lib.decoders, lib.trainers
    options = {"vocab_size": vocab_size, "show_progress": False}
    if kind == "bpe":
        tokenizer = lib.Tokenizer(lib.models.BPE())
        # The first word gets a leading space like any other. ByteLevel's own option would lose an existing space.
        tokenizer.normalizer = lib.normalizers.Prepend(" ")
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Replace(lib.Regex(r"\A "), "")])
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        return tokenizer, trainers.BpeTrainer(special_tokens=[START, END], initial_alphabet=alphabet, **options)
    if kind == "char":
        tokenizer = lib.Tokenizer(lib.models.WordLevel(unk_token=UNKNOWN))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(lib.Regex(r"[\s\S]"), "isolated")
        tokenizer.decoder = decoders.Fuse()
        return tokenizer, trainers.WordLevelTrainer(special_tokens=[START, END, UNKNOWN], **options)

    # A word includes the space before it as ▁, so that decoding restores the spacing around punctuation.
    whole, unknown = kind == "word", f"▁{UNKNOWN}"
    model = (
        lib.models.WordLevel(unk_token=unknown)
        if whole
        else lib.models.WordPiece(unk_token=unknown, max_input_chars_per_word=500)
    )
    tokenizer = lib.Tokenizer(model)
    steps = pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    tokenizer.decoder = decoders.Sequence([decoders.Replace(lib.Regex(r"\A##"), ""), decoders.Metaspace()])
    trainer = trainers.WordLevelTrainer if whole else trainers.WordPieceTrainer
    return tokenizer, trainer(special_tokens=[START, END, unknown], **options)


def character_bpe(vocab_size: int, for_sentences: bool) -> tuple[Any, Any]:
    """Returns a tokenizer that merges characters and falls back to bytes only for unseen ones, and its trainer.
    Byte-level merges would straddle Japanese characters, so a model could generate half of one."""
    lib = require("tokenizers")
    inner = lib.Tokenizer(lib.models.BPE(byte_fallback=True))
    inner.pre_tokenizer = lib.pre_tokenizers.Split(lib.Regex(RUNS), "isolated")
    decoders = [lib.decoders.ByteFallback(), lib.decoders.Fuse()]
    if for_sentences:  # the first word gets a leading space like any other
        inner.normalizer = lib.normalizers.Prepend(" ")
        decoders.append(lib.decoders.Strip(" ", 1, 0))
    inner.decoder = lib.decoders.Sequence(decoders)
    special = [START, END, *(f"<0x{byte:02X}>" for byte in range(256))]
    return inner, lib.trainers.BpeTrainer(vocab_size=vocab_size, special_tokens=special, show_progress=False)


def train(inner: Any, trainer: Any, texts: Iterable[str]) -> None:
    """Trains in a thread, because `tokenizers` ignores Ctrl-C until it has finished."""
    done: Future[None] = Future()

    def work() -> None:
        try:
            done.set_result(inner.train_from_iterator(texts, trainer))
        except BaseException as error:
            done.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.1)  # on Windows, Ctrl-C interrupts only a wait with a timeout
    done.result()
