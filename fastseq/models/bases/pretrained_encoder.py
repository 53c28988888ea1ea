"""The base of the text encoders whose checkpoints may have any of the four heads."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from fastseq.backends.contract import Array
from fastseq.io.checkpoint import Checkpoint
from fastseq.models.bases.config import setting
from fastseq.models.bases.encoder import EncoderModel, Head
from fastseq.models.bases.heads import HeadChoice, chosen_head, initialise, labels_in, plain_pooler, saved_classes
from fastseq.models.bases.pretrained import PretrainedModel

# How the name of a class of transformers ends, for each head.
CLASS_ENDINGS: dict[Head, str] = {
    "masked": "ForMaskedLM",
    "sequence": "ForSequenceClassification",
    "token": "ForTokenClassification",
    "none": "Model",
}
COUNTERS = r"embeddings\.(position|token_type)_ids"  # which older files hold
KNOWN_HEADS = r"(pooler|(pre_)?classifier|cls\.(predictions|seq_relationship)|(lm_)?head|decoder|vocab_\w+)\..+"
ANY_HEAD = r"(?!(embeddings|encoder|transformer|layers|final_norm)\.).+"


class HeadNames(NamedTuple):
    """What a family's checkpoints call its heads."""

    class_names: Sequence[str]  # in transformers, before "Model" or "ForMaskedLM"; the first is the one that is written
    layers: Mapping[str, Mapping[str, str]]  # for each head, a checkpoint's name for each of its layers, and ours
    word_output: str  # the masked head's last layer, which is tied to the embedding
    word_bias: str
    has_pooler: bool  # when it has no head

    def architectures(self, head: Head) -> list[str]:
        return [self.class_names[0] + CLASS_ENDINGS[head]]

    def of(self, head: Head) -> dict[str, str]:
        """Return the names of a head's layers and of its bias, for `layer_views`."""
        return {**self.layers[head], self.word_bias: "table.b"}

    def saved_in(self, checkpoint: Checkpoint) -> HeadChoice:
        classes = checkpoint.config.get("architectures") or self.architectures("none")
        for head, ending in *CLASS_ENDINGS.items(), ("masked", "ForPreTraining"):
            if classes not in [[name + ending] for name in self.class_names]:
                continue
            if head in ("masked", "none"):
                return HeadChoice("masked" if f"{next(iter(self.layers['masked']))}.weight" in checkpoint else "none")
            output = next(theirs for theirs, ours in self.layers[head].items() if ours == "output_layer")
            return HeadChoice(head, saved_classes(checkpoint, output))
        return HeadChoice(None)


class PretrainedEncoder(EncoderModel, PretrainedModel):
    """Its config has the fields `head` and `n_classes`, and the `HeadNames` `head_names`.

    The first of its `checkpoint_views` is the token embedding.
    """

    unused_pooler: Mapping[str, Array] = {}  # which transformers expects in a model with no head
    head = setting("head")

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, head: Head | None, n_classes: int | None) -> Self:
        names: HeadNames = cls.config_class.from_checkpoint(checkpoint).head_names  # type: ignore[attr-defined]
        saved = names.saved_in(checkpoint)
        chosen = chosen_head(checkpoint, saved, head, n_classes)
        model = cls.blank(checkpoint, head=chosen.kind, n_classes=chosen.classes)
        if chosen.kind == "none" and "pooler.dense.weight" in checkpoint:
            model.unused_pooler = plain_pooler(model.config.d_model)
        views = model.checkpoint_views(model.named_params()) | dict(model.unused_pooler)
        if chosen == saved:
            model.labels = labels_in(checkpoint, chosen.classes)
        else:  # the head is new, except for layers such as a pooler, which the checkpoint has under the same name
            layers = names.layers[chosen.kind].items()
            new = [name for name, ours in layers if ours == "output_layer" or f"{name}.weight" not in checkpoint]
            tensors = [f"{name}.{tensor}" for name in new for tensor in ("weight", "bias")]
            initialise(views, [name for name in tensors if name in views], checkpoint)
            if names.word_bias not in checkpoint:
                views.pop(names.word_bias, None)
        ties = {f"{names.word_output}.weight": next(iter(views)), f"{names.word_output}.bias": names.word_bias}
        ties.pop(names.word_bias, None)  # in a family that has only one name for it
        if chosen.kind != "masked":  # then the second names matter only if the first are absent
            ties = {second: name for second, name in ties.items() if name not in checkpoint}
        checkpoint.fill(views, ties=ties, unneeded=f"{COUNTERS}|{ANY_HEAD if saved.kind is None else KNOWN_HEADS}")
        return model

    def unused_tensors(self) -> Mapping[str, Array]:
        """Return any pooler that `transformers` expects in a model with no head: the checkpoint's, or an identity."""
        has_pooler = self.head == "none" and self.config.head_names.has_pooler
        return (self.unused_pooler or plain_pooler(self.table.W.shape[1])) if has_pooler else {}
