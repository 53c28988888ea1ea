"""The base of the model families that `transformers` also has."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from fastseq.backends.contract import Array
from fastseq.files import StrPath
from fastseq.io.checkpoint import Checkpoint, open_checkpoint
from fastseq.io.writer import saving
from fastseq.models.bases.config import ModelConfig
from fastseq.models.bases.heads import count_classes, has_sequence_head, labels_config, labels_in
from fastseq.models.bases.loading import load_model
from fastseq.models.bases.model import Model
from fastseq.models.bases.saving import checked_views, why_not_portable, write_model
from fastseq.weights.quantizing import Weights


class PretrainedModel(Model):
    """The base class of model families that load and save checkpoints in the layout of `transformers`.

    A subclass sets `config_class`, keeps an instance of it as `config`, and writes `checkpoint_views`. Its constructor
    takes the config's fields as keywords. It also takes `init_std`, which is 0 when the weights are about to be loaded.
    :doc:`/docs/pretrained` has a complete example.

    Attributes
    ----------
    config_class : type
        The family's subclass of `ModelConfig`.
    config : ModelConfig
        The model's hyperparameters.
    generation : dict or None
        For a model that generates, the options of `sample` that its checkpoint asks for. See `Checkpoint.generation`.
    labels : list of str or None
        For a classifier, the names of its classes, in the order of their ids.
    input_kind : {"text", "image", "audio"}
        What the model reads. The default is ``"text"``.
    preprocessing : dict or None
        For an image or audio model, the contents of the checkpoint's ``preprocessor_config.json``.
    unneeded_tensors : str
        A regular expression for the names of the checkpoint's tensors that may be left unread.
    optional_tensors : str
        A regular expression for the names of the views that keep their initial values if the checkpoint lacks them.
    classifier_class : type or None
        For a family that generates, the class that opens its checkpoints that classify sequences.
    renamed_on_loading : dict
        The regular expressions, with their replacements, by which `transformers` renames the checkpoint's modules as
        it loads them. PEFT uses the new names, so adapters are written with them. They are read with either.

    See Also
    --------
    register_family : Make `from_pretrained` and the task classes open the family.
    """

    config_class: ClassVar[type[ModelConfig]]
    unneeded_tensors: ClassVar[str] = ""
    optional_tensors: ClassVar[str] = ""
    classifier_class: ClassVar["type[PretrainedModel] | None"] = None
    generation: Mapping[str, Any] | None = None
    labels: list[str] | None = None
    input_kind = "text"
    preprocessing: Mapping[str, Any] | None = None
    renamed_on_loading: Mapping[str, str] = {}

    @classmethod
    def blank(cls, checkpoint: Checkpoint, **settings: Any) -> Self:
        """Build a model with the hyperparameters of a `Checkpoint`, but do not read its weights yet.

        Any `settings` override the checkpoint's hyperparameters.
        """
        family: Any = cls
        return family(**cls.config_class.from_checkpoint(checkpoint, **settings).settings(), init_std=0)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, head: Any, n_classes: int | None) -> Self:
        """Build the model, and fill its weights from a `Checkpoint`.

        `from_pretrained` calls this with its own `head` and `n_classes`, which may be None. Override it in a family
        that has a choice of heads, or that does without a config.
        """
        if hasattr(cls, "start_decoding") and (head is not None or n_classes is not None):
            raise ValueError(f"head and n_classes are for encoders, but {checkpoint.name} is a language model")
        model: Any = cls.blank(checkpoint)
        own_classes = count_classes(model)
        if head not in (None, getattr(model, "head", None)) or n_classes not in (None, own_classes):
            raise ValueError(f"{cls.__name__} loads only its own head; a choice of heads needs its own from_checkpoint")
        if own_classes is not None:
            model.labels = labels_in(checkpoint, own_classes)
        views = checked_views(model, model.named_params())
        views = {x: view for x, view in views.items() if x in checkpoint or not re.fullmatch(cls.optional_tensors, x)}
        checkpoint.fill(views, ties=model.tied_tensors(), unneeded=cls.unneeded_tensors)
        return model

    def checkpoint_config(self) -> dict[str, Any]:
        """Return the contents of the model's ``config.json``, as a dict."""
        return self.config.to_json() | labels_config(self.labels, count_classes(self))

    def tied_tensors(self) -> Mapping[str, str]:
        """Return a dict from each second name of a tied tensor to its name in `checkpoint_views`."""
        return {}

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Return views of the model's arrays, with the names and shapes that they have in a checkpoint.

        Loading writes into the views, and saving reads from them. Every weight must therefore have a view, and a copy
        will not do. `layer_views` and `joined_views` make the usual ones.

        Parameters
        ----------
        arrays : dict of str to array
            The model's ``named_params()`` or ``named_grads()``.

        Returns
        -------
        dict of str to array
        """
        raise NotImplementedError(f"{type(self).__name__} does not define checkpoint_views")

    def unused_tensors(self) -> Mapping[str, Array]:
        """Return a dict of the tensors that `transformers` expects in a checkpoint, but this model does not use."""
        return {}

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: StrPath | Checkpoint,
        head: Any = None,
        n_classes: int | None = None,
        *,
        revision: str | None = None,
        weights: Weights | None = None,
    ) -> Self:
        """Load a checkpoint of this family from a folder or the Hugging Face Hub.

        It takes the same arguments as `fastseq.from_pretrained`, but refuses a checkpoint of another family.
        `name_or_folder` may also be a `Checkpoint`, which then supplies `revision` and `weights`.
        """
        checkpoint = open_checkpoint(name_or_folder, revision, weights)
        if checkpoint._is_own and checkpoint.config.get("family") not in cls.config_class.model_types:
            raise ValueError(f"{checkpoint.name} is not a {cls.__name__}")
        if cls.classifier_class is not None and has_sequence_head(checkpoint):
            raise ValueError(f"{checkpoint.name} is a {cls.classifier_class.__name__}, not a {cls.__name__}")
        return load_model(cls, checkpoint, head, n_classes)

    def save_pretrained(self, folder: StrPath, *, generation: Mapping[str, Any] | None = None) -> None:
        """Save the model to a folder that `from_pretrained` and `transformers` can load.

        The weights are saved in float32. :doc:`/docs/folders` says which existing files a save may replace.

        Parameters
        ----------
        folder : str or path
            It is created if necessary.
        generation : dict, optional
            The options of `sample` to save, in place of ``model.generation``.

        Raises
        ------
        ValueError
            If the model is quantised, has unmerged LoRA layers, or has layers that its `config` does not describe.
        FileExistsError
            If the save would replace a file that it may not.
        """
        if reason := why_not_portable(self):
            raise ValueError(reason)
        with saving(folder) as staging:
            write_model(staging, self, self.generation if generation is None else generation, portable=True)
