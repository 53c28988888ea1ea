"""The same questions for one of our tokenizers and for one of `transformers`."""

from tests.helpers import FIXTURES

FOLDER = FIXTURES / "tokenizers"
LINES = ["Hello world, the cat sat.", "Naïve café!  12 or 345 ", "", " the <mask> [MASK]</s>mat<|im_end|>\n"]
PAIRS = ["the mat", "It is on the cat, the cat", "user", "Hello"]
CHAT = [
    {"role": "system", "content": "the cat"},
    {"role": "user", "content": " Hello,\n  12 café"},
    {"role": "assistant", "content": "It sat."},
    {"role": "user", "content": "on the mat"},
]
CALLS = {"singles": (LINES, None, None), "pairs": (LINES, PAIRS, None), "cut": (LINES, PAIRS, 12)}


def theirs(tokenizer):
    results = {"plain": tokenizer(LINES, add_special_tokens=False).input_ids}
    for name, (lines, pairs, longest) in CALLS.items():
        options = {"return_token_type_ids": True, "return_offsets_mapping": True}
        batch = tokenizer(lines, pairs, truncation=bool(longest), max_length=longest, **options)
        words = [[-1 if word is None else word for word in batch.word_ids(n)] for n in range(len(lines))]
        offsets = [list(map(list, row)) for row in batch.offset_mapping]
        results[name] = [batch.input_ids, batch.token_type_ids, offsets, words]
    if tokenizer.chat_template:
        chats = [tokenizer.apply_chat_template(CHAT, add_generation_prompt=prompt) for prompt in (False, True)]
        results["chats"] = [chat.input_ids for chat in chats]
    first = tokenizer.cls_token_id if tokenizer.cls_token_id is not None else tokenizer.bos_token_id
    last = tokenizer.sep_token_id if tokenizer.sep_token_id is not None else tokenizer.eos_token_id
    return results | {"marks": [first, last, tokenizer.mask_token_id, tokenizer.pad_token_id, len(tokenizer)]}


def ours(tokenizer):
    results = {"marks": [tokenizer.start_id, tokenizer.end_id, tokenizer.mask_id, tokenizer.pad_id, len(tokenizer)]}
    results["plain"] = tokenizer.encode_batch(LINES, special=True)
    for name, arguments in CALLS.items():
        batch = tokenizer.encode_aligned(*arguments, special=True)
        ids, mask, type_ids = tokenizer.encode_padded(*arguments, special=True)
        assert (ids[~mask] == (tokenizer.pad_id or 0)).all() and (batch.ids == ids).all()
        arrays = ids, type_ids, batch.offsets, batch.word_ids
        results[name] = [[row[real].tolist() for row, real in zip(x, mask, strict=True)] for x in arrays]
    if tokenizer.chat_template:
        results["chats"] = [tokenizer.encode_chat(CHAT, add_generation_prompt=prompt) for prompt in (False, True)]
    return results
