"""Writes a tiny random SmolVLM with its processor, and what `transformers` computes from it.

python -m tools.record_smolvlm
"""

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from tools.record_media import FOLDER, randomised, record

SPECIAL = ["<s>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
CHARACTERS = " \n:<>?AUabcdefghijklmnopqrstuvwxyz"
# Like the published template, it can read a content only as a list of parts.
TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role | capitalize }}:{% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% elif part.type == 'text' %} {{ part.text }}{% endif %}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 12}
SHAPES = (17, 9), (5, 31), (1, 1), (40, 41)  # the height and width of each image


def make_processor() -> transformers.Idefics3Processor:
    vocabulary = {token: i for i, token in enumerate([*SPECIAL, *CHARACTERS])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.decoder = tokenizers.decoders.Fuse()
    inner.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token=SPECIAL[1])
    sizes = {"size": {"longest_edge": 20}, "max_image_size": {"longest_edge": 8}}
    images = transformers.Idefics3ImageProcessorPil(**sizes, image_mean=[0.4, 0.5, 0.6])
    return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)


def main() -> None:
    processor = make_processor()
    text = SIZES | {"vocab_size": len(processor.tokenizer), "num_key_value_heads": 1, "pad_token_id": 0}
    text |= {"max_position_embeddings": 512, "bos_token_id": 0, "eos_token_id": 1}
    vision = SIZES | {"hidden_size": 8, "image_size": 8, "patch_size": 2}
    kind = transformers.Idefics3ForConditionalGeneration
    model = randomised(kind, text_config=text, vision_config=vision, image_token_id=2, scale_factor=2)

    rng = np.random.default_rng(0)
    images = [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in SHAPES]
    content = [{"type": "image"} for _ in images] + [{"type": "text", "text": "what is it?"}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=prompt, images=list(map(Image.fromarray, images)), return_tensors="pt")
    results = {f"image {i}": torch.from_numpy(image) for i, image in enumerate(images)}
    results |= {"ids": inputs.input_ids, "tiles": inputs.pixel_values[0]}
    results["greedy"] = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs.input_ids.shape[1] :]
    record("smolvlm", model, model(**inputs, labels=inputs.input_ids), results)
    processor.save_pretrained(FOLDER / "smolvlm")


if __name__ == "__main__":
    main()
