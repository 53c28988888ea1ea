"""The bytes that each token adds to a text. A token may hold only part of a character."""

from functools import lru_cache

from fastseq.tokenizer.tokenizer import Tokenizer

# Byte-level BPE spells these bytes as themselves, and the others as the characters from 256 on.
VISIBLE_BYTES = [*range(ord("!"), ord("~") + 1), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
HIDDEN_BYTES = [byte for byte in range(256) if byte not in VISIBLE_BYTES]
BYTE_OF_CHARACTER = {chr(byte): byte for byte in VISIBLE_BYTES} | {chr(256 + i): x for i, x in enumerate(HIDDEN_BYTES)}


def token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    """Returns each token's bytes in the middle of a text. Do not change the list, which is shared."""
    return _token_bytes(tokenizer, len(tokenizer))


@lru_cache(4)
def _token_bytes(tokenizer: Tokenizer, size: int) -> list[bytes]:
    inner = tokenizer._inner
    before = tokenizer.encode("a")  # a decoder may treat the space of a text's first token differently
    skipped = len(inner.decode(before, skip_special_tokens=False))
    texts = inner.decode_batch([[*before, i] for i in range(size)], skip_special_tokens=False)
    found = [text[skipped:].encode() for text in texts]
    for i, text in enumerate(texts):
        token = inner.id_to_token(i)
        if i in tokenizer._byte_values:
            found[i] = bytes([tokenizer._byte_values[i]])
        elif "\ufffd" in text and set(token) <= BYTE_OF_CHARACTER.keys():
            found[i] = bytes(BYTE_OF_CHARACTER[character] for character in token)
    return found
