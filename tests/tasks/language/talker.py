"""A tiny random chat model whose byte-level vocabulary can spell any text."""

import tokenizers

import fastseq

# It writes tool calls as Qwen's does, and can be told not to think.
TEMPLATE = """\
{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}
{% for message in messages if message.role != "developer" %}<|im_start|>{{ message.role }}\n{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>
{%- endfor %}
{% if add_generation_prompt %}<|im_start|>assistant\n{{ "" if enable_thinking is not false else "-" }}{% endif %}"""
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "犬"]}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "greet", "parameters": PERSON, "strict": True}},
    {"type": "function", "function": {"name": "wait", "strict": True}},
]
HELLO = [{"role": "user", "content": "Hello"}]


def talker(**settings):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    special = ["<|im_start|>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, special_tokens=special, initial_alphabet=alphabet)
    trainer.show_progress = False
    inner.train_from_iterator(['the cat sat on the mat, Hello user assistant {"name": "age"}'], trainer)
    inner.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer = fastseq.Tokenizer(inner, {"bos_token": special[0], "eos_token": special[1], "chat_template": TEMPLATE})
    sizes = {"d_model": 32, "n_heads": 2, "n_layers": 2, "d_ff": 64, "max_len": 1024, "init_std": 0.3}
    return fastseq.TextGenerator(fastseq.Llama(len(tokenizer) + 3, **sizes | settings), tokenizer)


def saying(generator, text):
    """A logits processor that makes the model say this text and stop, as far as a grammar lets it."""
    tokens = iter(generator.tokenizer.encode(text))

    def processor(ids, logits):
        logits[next(tokens, generator.tokenizer.end_id)] += 1000
        return logits

    return {"logits_processors": [processor]}
