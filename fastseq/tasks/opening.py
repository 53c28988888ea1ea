"""What kind of model a name or a folder holds, for the commands that take several kinds."""

from fastseq.models.bases.encoder import EncoderModel
from fastseq.models.registry import FAMILIES
from fastseq.weights import hub
from fastseq.weights.adapters import Adapter


def base_files(files: hub.ModelFiles) -> hub.ModelFiles:
    """An adapter's base model, or else the same files."""
    adapter = Adapter.in_place_of_model(files)
    return files if adapter is None else adapter.base_files()


def is_encoder(files: hub.ModelFiles) -> bool:
    config = hub.read_json(base_files(files).get(hub.CONFIG))
    return issubclass(FAMILIES.get(str(config.get("model_type")), object), EncoderModel)
