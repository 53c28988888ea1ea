"""The kinds of vocabulary that can be learned, and their training."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, Literal, get_args

from fastseq.extras import require

Kind = Literal["bpe", "wordpiece", "word", "char"]
KINDS: tuple[Kind, ...] = get_args(Kind)
# Every kind cuts text at punctuation, so no text can spell one of these.
START, END, UNKNOWN = "<s>", "</s>", "<unk>"
LARGEST_VOCABULARY = 10_000_000
# Bytes of text to learn merges from. A trainer holds every distinct word, and in unsegmented text nearly all are.
MERGES_SAMPLE = 8 << 20
# What merges stay within: letters, digits or signs with any space before them, or whitespace. Unsegmented text could
# make such a run endless, and training is quadratic in its length.
RUNS = r" ?[\p{L}\p{M}]{1,40}| ?\p{N}{1,40}| ?[^\s\p{L}\p{M}\p{N}]{1,40}|\s{1,40}(?!\S)|\s"


def untrained(kind: Kind, vocab_size: int) -> tuple[Any, Any]:
    """-> a tokenizer and its trainer"""
    lib = require("tokenizers")
    cutters, decoders, trainers = lib.pre_tokenizers, lib.decoders, lib.trainers
    options = {"vocab_size": vocab_size, "show_progress": False}
    if kind == "bpe":
        tokenizer = lib.Tokenizer(lib.models.BPE())
        # The first word gets a space like any other. ByteLevel's own option would lose one that was there.
        tokenizer.normalizer = lib.normalizers.Prepend(" ")
        tokenizer.pre_tokenizer = cutters.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Replace(lib.Regex(r"\A "), "")])
        alphabet = cutters.ByteLevel.alphabet()
        return tokenizer, trainers.BpeTrainer(special_tokens=[START, END], initial_alphabet=alphabet, **options)
    if kind == "char":
        tokenizer = lib.Tokenizer(lib.models.WordLevel(unk_token=UNKNOWN))
        tokenizer.pre_tokenizer, tokenizer.decoder = cutters.Split(lib.Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
        return tokenizer, trainers.WordLevelTrainer(special_tokens=[START, END, UNKNOWN], **options)

    # A word carries the space before it as ▁, so that decoding knows where punctuation stood.
    whole, unknown = kind == "word", f"▁{UNKNOWN}"
    model = (
        lib.models.WordLevel(unk_token=unknown)
        if whole
        else lib.models.WordPiece(unk_token=unknown, max_input_chars_per_word=500)
    )
    tokenizer = lib.Tokenizer(model)
    tokenizer.pre_tokenizer = cutters.Sequence([cutters.Metaspace(), cutters.Punctuation()])
    tokenizer.decoder = decoders.Sequence([decoders.Replace(lib.Regex(r"\A##"), ""), decoders.Metaspace()])
    trainer = trainers.WordLevelTrainer if whole else trainers.WordPieceTrainer
    return tokenizer, trainer(special_tokens=[START, END, unknown], **options)


def character_bpe(vocab_size: int, for_sentences: bool) -> tuple[Any, Any]:
    """Merges of bytes would straddle Japanese characters, so that a model could write half of one. So this merges
    characters, and spells only unseen ones in bytes. -> a tokenizer and its trainer"""
    lib = require("tokenizers")
    inner = lib.Tokenizer(lib.models.BPE(byte_fallback=True))
    inner.pre_tokenizer = lib.pre_tokenizers.Split(lib.Regex(RUNS), "isolated")
    decoders = [lib.decoders.ByteFallback(), lib.decoders.Fuse()]
    if for_sentences:  # the first word gets a space like any other
        inner.normalizer = lib.normalizers.Prepend(" ")
        decoders.append(lib.decoders.Strip(" ", 1, 0))
    inner.decoder = lib.decoders.Sequence(decoders)
    special = [START, END, *(f"<0x{byte:02X}>" for byte in range(256))]
    return inner, lib.trainers.BpeTrainer(vocab_size=vocab_size, special_tokens=special, show_progress=False)


def train(inner: Any, trainer: Any, texts: Iterable[str]) -> None:
    """In a thread, since the package is deaf to Ctrl-C until it has finished."""
    done: Future[None] = Future()

    def work() -> None:
        try:
            done.set_result(inner.train_from_iterator(texts, trainer))
        except BaseException as error:
            done.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.1)  # on Windows, only a timed wait hears Ctrl-C
    done.result()
