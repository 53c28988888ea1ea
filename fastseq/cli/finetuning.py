"""The `finetune` command."""

import argparse
from typing import Any

from fastseq.cli.options import (
    FileErrors,
    OneFile,
    add_prefix,
    add_revision,
    add_run,
    add_special,
    checkpoint_of,
    given,
    training_run,
)
from fastseq.data.records import parallel_records
from fastseq.tasks.base import ENCODER_DECODER, kind_of
from fastseq.tasks.finetuning.finetune import finetune
from fastseq.tasks.finetuning.settings import METHODS, TASK_NAMES
from fastseq.weights.quantizing import WEIGHT_KINDS

# The flags that override settings, grouped by the settings' section.
FLAGS = {
    "data": ["max_length", "batch_size", "chat", "special", "text_column", "label_column", "prefix"],
    "model": ["rank", "recompute", "weights"],
    "optimizer": ["lr"],
}
FLAGS["data"] += ["pair_column", "tag_names", "language"]
PARALLEL_FILES = {
    "--src": "the source texts, one per line, instead of --train",
    "--tgt": "the target texts for --src, one per line",
    "--valid-src": "the source texts for validation, instead of --valid",
    "--valid-tgt": "the target texts for --valid-src",
}


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def add_example_options(parser: Any, default: str | None = None) -> None:
    """Adds the options that say how examples are read. `default` replaces each one's own default in the help."""
    summary = (
        "turn each prompt and completion into two messages in the model's chat template "
        f"(default: {default or 'they are joined as they are'})"
    )
    parser.add_argument("--chat", action="store_const", const=True, help=summary)
    usual = "a usual name, such as text, tokens or anchor"
    summary = f"the column of an encoder's texts, words or anchors, or a Whisper's texts (default: {default or usual})"
    parser.add_argument("--text-column", metavar="NAME", help=summary)
    summary = f"for a text encoder, the column of labels or tags (default: {default or 'a usual name, such as label'})"
    parser.add_argument("--label-column", metavar="NAME", help=summary)
    usual = "a usual name, such as text_pair or positive"
    summary = f"for a text encoder, the column with the second text of each pair (default: {default or usual})"
    parser.add_argument("--pair-column", metavar="NAME", help=summary)
    summary = (
        f"the names of tags that the file gives as numbers, in order (default: {default or 'a Parquet file has them'})"
    )
    parser.add_argument("--tag-names", type=_names, metavar="O,B-PER,...", help=summary)
    summary = (
        "for a Whisper, the spoken language of the examples that have no column named language, such as en "
        f"(default: {default or 'that of the checkpoint, or else it is detected'})"
    )
    parser.add_argument("--language", metavar="CODE", help=summary)
    usual = (
        "2048, 4096 with images, or 512 for a T5. The model's limit may lower it, and so may a classifier's tokenizer"
    )
    summary = (
        "the maximum number of tokens in an example. A longer chat or completion is skipped, a plain text is split, "
        f"and a classifier's text is truncated (default: {default or usual})"
    )
    parser.add_argument("--max-length", type=int, metavar="N", help=summary)


def _add_data_options(group: Any) -> None:
    summary = (
        "the training examples, as JSONL, JSON, CSV, TSV, CoNLL or Parquet. For a language model: chats, prompts and "
        "completions, texts, or chosen and rejected answers. For a T5: prompts and completions. For a text encoder: "
        "texts or pairs with labels or numbers, words with tags, or anchors with positives. For a ViT: a folder with "
        "one subfolder of images for each class. For a Whisper: the names of audio files, and their transcripts"
    )
    group.add_argument("--train", action=OneFile, metavar="FILE", help=summary)
    summary = f"what to learn: {', '.join(TASK_NAMES)} (default: it is seen from the examples, and printed)"
    group.add_argument("--task", choices=TASK_NAMES, metavar="TASK", help=summary)
    summary = (
        "the validation examples (default: a twentieth of --train is held out, or a tenth of a small set, up to 200 "
        "for a language model, 100 for preferences or speech, 500 for a T5 or a ViT, and 1,000 for a text encoder)"
    )
    group.add_argument("--valid", action=OneFile, metavar="FILE", help=summary)
    for flag, meaning in PARALLEL_FILES.items():
        group.add_argument(flag, action=OneFile, metavar="FILE", help=f"for a T5 or another translator, {meaning}")
    add_prefix(group)
    add_example_options(group)
    add_special(group, "the examples", "plain text in a message, and an error in a text, prompt or completion")


def _add_hyperparameters(group: Any) -> None:
    summary = (
        "lora trains small matrices beside the frozen weights, and full trains all the weights "
        "(default: full for a text encoder, and lora for an adapter and other models)"
    )
    group.add_argument("--method", choices=METHODS, help=summary)
    group.add_argument("--rank", type=int, metavar="R", help="the rank of the LoRA matrices (default: 8)")
    summary = (
        "the peak learning rate (default: lower for larger models. With lora, 0.001 for SmolLM2-135M and 0.00075 for "
        "ViT-Base; with full, 0.0003 for MiniLM and 0.00005 for BERT. Preferences, embeddings and a pretrained "
        "reranker get a fraction of that)"
    )
    group.add_argument("--lr", type=float, metavar="LR", help=summary)
    summary = (
        "the number of passes over the data (default: 3, or 1 for preferences, or 6 for a text classifier or a tagger; "
        "a small data set gets up to 12, to reach 150 steps)"
    )
    group.add_argument("--max-epochs", type=int, metavar="N", help=summary)
    summary = (
        "the maximum number of examples in a batch; the setting batch_tokens also limits it "
        "(default: 16; 8 for preferences, 32 for a text encoder or a T5, and 64 for an embedder on labelled texts; "
        "fewer for a small data set)"
    )
    group.add_argument("--batch-size", type=int, metavar="N", help=summary)
    summary = (
        "use gradient checkpointing, which runs each block again in the backward pass. Long examples need far less "
        "memory, a step takes about 1.4 times as long, and the gradients are the same. It may be turned on with "
        "--resume"
    )
    group.add_argument("--recompute", action="store_const", const=True, help=summary)
    summary = (
        "the format of the frozen base model; all but float32 save memory, and need the method lora "
        "(default: bfloat16 for LoRA on a checkpoint that is stored so, and otherwise float32)"
    )
    group.add_argument("--weights", choices=WEIGHT_KINDS, help=summary)


def add_finetune(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the pretrained model: its folder or Hugging Face name")
    add_revision(parser)
    add_run(parser, steps=" (default: set by the number of epochs)")
    _add_data_options(parser.add_argument_group("data"))
    _add_hyperparameters(parser.add_argument_group("hyperparameters"))
    parser.set_defaults(action=_finetune)


def _data_option(options: argparse.Namespace, single: str, sources: str, targets: str) -> Any:
    """Returns the data of the `single` file option, or of the `sources` and `targets` options, or None."""
    found = given(options, single, sources, targets)
    if set(found) <= {single}:
        return found.get(single)
    if set(found) != {sources, targets}:
        raise ValueError(f"give either --{single}, or both --{sources} and --{targets}".replace("_", "-"))
    if kind_of(checkpoint_of(options)) != ENCODER_DECODER:
        raise ValueError(f"parallel files are for a T5; give this model its examples with --{single}")
    return parallel_records(found[sources], found[targets], options.encoding)


def _finetune(options: argparse.Namespace) -> None:
    errors = FileErrors()
    with training_run(options, **FLAGS) as run:
        if (train := _data_option(options, "train", "src", "tgt")) is None:
            raise ValueError("give --train, or for a T5 --src and --tgt")
        valid = _data_option(options, "valid", "valid_src", "valid_tgt")
        run |= given(options, "task", "method", "revision", "encoding")
        finetune(options.model, train, valid=valid, on_error=errors.note, **run)
    errors.fail_if_any()
