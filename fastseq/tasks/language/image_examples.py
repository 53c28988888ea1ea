"""Makes a vision-language model's examples from chats with images."""

import hashlib
from collections.abc import Collection, Sequence

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.data.batches import Batch
from fastseq.data.chat_formats import Message
from fastseq.data.chat_images import ChatImage, listed_images, refuse_missing_images, split_images, with_listed_images
from fastseq.data.completions import CompletionMaker
from fastseq.data.examples import REFUSED, Example
from fastseq.data.images import as_image
from fastseq.data.records import Record
from fastseq.models.smolvlm import SmolVLM
from fastseq.tasks.vision.tiles import Layout, Tiler, Tiles
from fastseq.tokenizer.tokenizer import Tokenizer

MAX_CACHED_BYTES = 2 << 30  # for the images' embeddings. Those that do not fit are computed again when they are needed.


class ImageChatMaker(CompletionMaker):
    """Its batches hold the images' embeddings, so the image encoder does not train, and reads each image once."""

    refused = tuple(key for key in REFUSED if key not in ("image", "images"))

    def __init__(
        self,
        model: SmolVLM,
        tokenizer: Tokenizer,
        max_length: int,
        special: bool | None,
        end_ids: Collection[int],
        as_chat: bool,
    ) -> None:
        super().__init__(tokenizer, max_length, special, end_ids, as_chat)
        self._model = model
        self._tiler = Tiler(model, tokenizer)
        self._images: dict[bytes, tuple[ChatImage, Layout]] = {}  # by digest, as is the next
        self._embeddings: dict[bytes, Array] = {}
        self._cached_bytes = 0

    def _needs_chat(self, record: Record) -> bool:
        return super()._needs_chat(record) or bool(listed_images(record))

    def _running_text(self, record: Record) -> Example:
        if listed_images(record):
            raise record.fault("it has an image, so it needs 'messages', or a 'prompt' and a 'completion'")
        return super()._running_text(record)

    def _joined(self, record: Record, prompt: str, answer: str) -> Example:
        refuse_missing_images(record)
        return super()._joined(record, prompt, answer)

    def _chat_examples(self, record: Record, messages: list[Message], first_answer: int) -> list[Example]:
        messages = with_listed_images(record, messages)
        if not isinstance(messages, list) or not any(_has_parts(message) for message in messages):
            refuse_missing_images(record)
            return super()._chat_examples(record, messages, first_answer)
        try:
            messages, images = split_images(messages, record.folder)
            digests = [self._remember(image) for image in images]
        except (OSError, TypeError, ValueError) as error:
            raise record.fault(str(error)) from None
        examples = self._chat_tokenizer().examples(record, messages, first_answer, self.max_length, has_images=True)
        return [self._expanded(record, example, digests) for example in examples]

    def _remember(self, image: ChatImage) -> bytes:
        opened = as_image(image.source)
        layout = self._tiler.layout(opened, image.is_low_detail)
        digest = hashlib.sha256(f"{opened.size} {layout}".encode() + opened.tobytes()).digest()
        self._images.setdefault(digest, (image, layout))
        return digest

    def _expanded(self, record: Record, example: Example, digests: list[bytes]) -> Example:
        """An example may end before the chat does, and then has only its first images."""
        digests = digests[: np.count_nonzero(example.ids == self._model.image_token_id)]
        if not digests:
            raise record.fault("the model would answer without any image; put its images before the first answer")
        try:
            parts = self._tiler.expanded(example.ids.tolist(), [self._images[digest][1] for digest in digests])
        except ValueError as error:
            raise record.fault(str(error)) from None
        loss_mask = example.loss_mask.repeat([len(part) for part in parts])
        return example._replace(ids=np.concatenate(parts, dtype=np.int32), loss_mask=loss_mask, images=tuple(digests))

    def key(self, example: Example) -> bytes:
        """The questions about one image stay on one side, since the model could learn the image by heart."""
        return b"".join(example.images) or super().key(example)

    def shareable_ids(self, example: Example) -> Array:
        positions = np.flatnonzero(example.ids == self._model.image_token_id)
        return example.ids[: positions[0]] if example.images else super().shareable_ids(example)

    def _embedded(self, digest: bytes) -> Array:
        if (embeddings := self._embeddings.get(digest)) is None:
            image, layout = self._images[digest]
            tiles = Tiles(self._tiler.tiles(as_image(image.source), layout), self._tiler)
            embeddings = to_cpu(self._model.embed_images(np.stack(list(tiles))))
            if self._cached_bytes < MAX_CACHED_BYTES:
                self._embeddings[digest] = embeddings
                self._cached_bytes += embeddings.nbytes
        return embeddings

    def batch(self, examples: Sequence[Example]) -> Batch:
        batch = super().batch(examples)
        embeddings = [self._embedded(digest) for example in examples for digest in example.images]
        return batch._replace(inputs=(*batch.inputs, np.concatenate(embeddings))) if embeddings else batch


def _has_parts(message: object) -> bool:
    return isinstance(message, dict) and isinstance(message.get("content"), list)
