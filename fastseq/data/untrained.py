"""The kinds of vocabulary that can be learned from sentences."""

from typing import Any, Literal, get_args

from fastseq.extras import require

Kind = Literal["bpe", "wordpiece", "word", "char"]
KINDS: tuple[Kind, ...] = get_args(Kind)
# Every kind cuts text at punctuation, so no text can spell one of these.
START, END, UNKNOWN = "<s>", "</s>", "<unk>"
LARGEST_VOCABULARY = 10_000_000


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
