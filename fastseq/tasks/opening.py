"""What kind of model a name or a folder holds, for the commands that take several kinds."""

from fastseq.models.bases.encoder import EncoderModel
from fastseq.models.bases.encoder_decoder import EncoderDecoderModel
from fastseq.models.registry import FAMILIES
from fastseq.weights import hub
from fastseq.weights.adapters import Adapter


def base_files(files: hub.ModelFiles) -> hub.ModelFiles:
    """An adapter's base model, or else the same files."""
    adapter = Adapter.in_place_of_model(files)
    return files if adapter is None else adapter.base_files()


def _family_of(files: hub.ModelFiles) -> type:
    config = hub.read_json(base_files(files).get(hub.CONFIG))
    return FAMILIES.get(str(config.get("model_type")), object)


def is_encoder(files: hub.ModelFiles) -> bool:
    return issubclass(_family_of(files), EncoderModel)


def is_text_to_text(files: hub.ModelFiles) -> bool:
    """Whether it is a checkpoint of an encoder-decoder, such as T5."""
    return issubclass(_family_of(files), EncoderDecoderModel)
