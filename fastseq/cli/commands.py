"""The table of commands: each one's name, arguments, description and examples."""

import argparse
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fastseq.cli import (
    chatting,
    demo,
    embedding,
    evaluation,
    exporting,
    finetuning,
    generating,
    labelling,
    language,
    media,
    run,
    serving,
    translation,
)
from fastseq.config import show_config


class Command(NamedTuple):
    name: str
    add_arguments: Callable[[argparse.ArgumentParser], None] | None  # None if it has only subcommands
    summary: str  # its line in the list of commands
    description: str  # paragraphs with blank lines between them, which are wrapped for printing
    examples: Sequence[str]
    subcommands: Sequence["Command"] = ()


def _add_info(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action=lambda _: show_config())


DESCRIPTION = """Train, fine-tune and run sequence models.

    Use fastseq COMMAND --help to see the options of a command. Wherever a command takes a MODEL, give it a folder or
    the name of a model on the Hugging Face Hub."""
EXAMPLES = [
    "fastseq demo",
    "fastseq finetune HuggingFaceTB/SmolLM2-135M-Instruct --train chats.jsonl --out tuned",
    "fastseq chat tuned",
]
_INTERRUPTING = "Ctrl-C saves a checkpoint and stops. To continue, repeat the command with --resume."
_UNREADABLE = "A file that cannot be read is reported and skipped, and the exit status is then 1."

TRAIN_COMMANDS = [
    Command(
        "translation",
        translation.add_train,
        "train a translator on two parallel text files",
        f"""Learn a vocabulary, and train a Transformer to translate. Give either --src and --tgt, two files whose lines
        translate each other, or --data.

        {_INTERRUPTING}""",
        [
            "fastseq train translation --src train.en --tgt train.ja --out en-ja",
            "fastseq train translation --data multi30k --preset tiny --out en-de",
        ],
    ),
    Command(
        "lm",
        language.add_train,
        "train a language model on a text file",
        f"""Learn a vocabulary, and train a language model on plain text. Give either --text or --data. With --init, a
        pretrained model continues its training on your text.

        {_INTERRUPTING}""",
        [
            "fastseq train lm --text novel.txt --preset fast --out novel",
            "fastseq train lm --data shakespeare --init distilbert/distilgpt2 --out bard",
        ],
    ),
]

COMMANDS = [
    Command(
        "info",
        _add_info,
        "show the backend, instruction set and threads in use",
        "Show the version, backend, instruction set, number of threads, precision and processor in use.",
        ["fastseq info"],
    ),
    Command(
        "demo",
        demo.add_demo,
        "train a small translator, to check the installation",
        """Train a small Transformer on generated sentences, and translate with it. Then time one training step on the
        compiled kernels and on the NumPy reference backend. Nothing is downloaded.""",
        ["fastseq demo"],
    ),
    Command(
        "run",
        run.add_arguments,
        "run one of the book's scripts on fastseq's layers",
        """Run a script from Deep Learning from Scratch 2, without editing it. Each class and function that is still as
        the book wrote it is replaced with fastseq's. Those that you have edited are kept.

        Put fastseq's options before the script's name. The arguments after it, the output and the exit status are the
        script's own.""",
        ["fastseq run train_rnnlm.py", "fastseq run --keep TimeLSTM --profile train_rnnlm.py"],
    ),
    Command(
        "train",
        None,
        "train a translator or a language model on your text",
        "Train a translator or a language model on your own text. To adapt a pretrained model, see also finetune.",
        [
            "fastseq train translation --src train.en --tgt train.ja --out en-ja",
            "fastseq train lm --text novel.txt --out novel",
        ],
        TRAIN_COMMANDS,
    ),
    Command(
        "translate",
        translation.add_translate,
        "translate or summarise each line of standard input",
        """Translate standard input. Each input line gives one output line in UTF-8, and a blank line stays blank. Lines
        are answered as they arrive, so another program can use the command through a pipe.

        A model that was trained to summarise does that instead. Give it each article on one line.""",
        [
            "fastseq translate facebook/bart-large-cnn < articles.txt",
            'echo "A dog runs." | fastseq translate en-de',
            'echo "A dog runs." | fastseq translate google-t5/t5-small --prefix "translate English to German:"',
        ],
    ),
    Command(
        "generate",
        generating.add_generate,
        "continue a prompt, or answer a file of prompts or chats",
        """Print a prompt and then its continuation, in UTF-8, as it is generated. A T5 prints only its answer. The text
        ends at the end-of-sequence token (EOS) or at --max-tokens. No chat template is applied to a prompt.

        With --input, answer many examples at once. Each has a "prompt", or the "messages" of a chat. Each output line
        is that example as JSON, with its "generated_text" and "finish_reason" added. An example that cannot be answered
        gets an "error" instead, and the exit status is then 1.

        The sampling options default to those in the model's generation_config.json. If it has none, a language model
        samples a text at temperature 1. A chat, and a T5's answer, are decoded greedily.""",
        [
            'fastseq generate distilbert/distilgpt2 --prompt "Once upon a time" --top-k 40',
            'fastseq generate google/flan-t5-small --prompt "What is the capital of Germany?"',
            "fastseq generate tuned --input prompts.jsonl > answers.jsonl",
        ],
    ),
    Command(
        "finetune",
        finetuning.add_finetune,
        "fine-tune a pretrained model on your examples",
        f"""Fine-tune a pretrained model. The task is seen from the examples, and printed. A language model learns
        answers or preferences, and a T5 or a BART answers. A text encoder learns labels, numbers, tags or embeddings, a
        ViT labels, and a Whisper transcripts. The weights that do best in validation are written to --out: an adapter
        after LoRA, or a whole model after full fine-tuning. If MODEL is an adapter, it is trained further.

        For a ViT or a Whisper, a file that cannot be read is reported and skipped. The model is still written, and the
        exit status is 1.

        {_INTERRUPTING}""",
        [
            "fastseq finetune HuggingFaceTB/SmolLM2-135M-Instruct --train chats.jsonl --out tuned",
            "fastseq finetune sentence-transformers/all-MiniLM-L6-v2 --train tickets.csv --out router",
            "fastseq finetune google-bert/bert-base-cased --train names.conll --out tagger",
            "fastseq finetune google/vit-base-patch16-224 --train birds --out bird-spotter",
        ],
    ),
    Command(
        "chat",
        chatting.add_chat,
        "chat with a language model",
        """Chat with a model that has a chat template. Each line of input is one message. Type /new to start a new chat,
        Ctrl-C to stop an answer, and Ctrl-D to exit (on Windows, Ctrl-Z then Enter). Decoding is greedy unless an
        option or the model's generation_config.json asks for sampling.

        When the chat outgrows the model's context, the oldest turns are dropped, with a warning. A message that cannot
        fit by itself is skipped, and the exit status is then 1.""",
        [
            'fastseq chat HuggingFaceTB/SmolLM2-135M-Instruct --system "Answer briefly."',
            'echo "What is the capital of Spain?" | fastseq chat tuned',
        ],
    ),
    Command(
        "serve",
        serving.add_serve,
        "serve a model through OpenAI's API",
        """Serve a language model at /v1/chat/completions and /v1/completions, or a text encoder at /v1/embeddings. Any
        client of OpenAI's API can use it. Requests that arrive together are generated together. Ctrl-C stops it.

        If the environment variable FASTSEQ_API_KEY is set, every request must give that key. Without it, the server
        listens only on this computer. Web pages cannot use the server.""",
        ["fastseq serve tuned --port 8000", "fastseq serve sentence-transformers/all-MiniLM-L6-v2 --port 8001"],
    ),
    Command(
        "classify",
        labelling.add_classify,
        "label or rerank lines of text, or label images",
        f"""Label each line of text with a text classifier, or each image with a ViT. Each output line has a label and
        its probability, separated by a tab. For an image, the file's name comes first. A blank line stays blank. A
        regression model prints its values in place of probabilities, and a reranker its score. A multi-label model
        prints every label that applies.

        With --labels, a model for natural language inference chooses among labels of your own, without training.

        Control characters in a label are escaped. A label that a spreadsheet would run as a formula is prefixed with
        an apostrophe.

        With a ViT, folders are searched at any depth. {_UNREADABLE}""",
        [
            "fastseq classify facebook/bart-large-mnli news.txt --labels sports,politics,science",
            'echo "Where is my parcel?" | fastseq classify router',
            "fastseq classify google/vit-base-patch16-224 cat.jpg --top 5",
            'fastseq classify cross-encoder/ms-marco-MiniLM-L6-v2 passages.txt --query "Who wrote Hamlet?"',
        ],
    ),
    Command(
        "tag",
        labelling.add_tag,
        "find names and other spans in lines of text",
        """Find labelled spans, such as named entities, in each line of text, and print one line for each span. Its
        fields are separated by tabs: the number of the input line, the label, the probability, the span's start and end
        in characters from 0, and its text. A line that is too long for the model is read in parts, with a warning.""",
        ['echo "Ada Lovelace lived in London." | fastseq tag dslim/bert-base-NER'],
    ),
    Command(
        "detect",
        media.add_detect,
        "detect the objects in images",
        f"""Detect the objects in images with a DETR, and print one line for each object, most likely first. Its fields
        are separated by tabs: the file, the label, the probability, and the box's left, top, right and bottom in
        pixels.

        {_UNREADABLE}""",
        ["fastseq detect facebook/detr-resnet-50 street.jpg --out boxes.png"],
    ),
    Command(
        "transcribe",
        media.add_transcribe,
        "transcribe the speech in audio and video files",
        f"""Transcribe recordings of any length with a Whisper, as text or as subtitles. A line is usually a sentence.
        If you give several files or a folder, each line starts with the file's name and a tab.

        {_UNREADABLE}""",
        [
            "fastseq transcribe openai/whisper-tiny talk.mp3",
            "fastseq transcribe openai/whisper-base lecture.mp4 --out lecture.srt",
            "fastseq transcribe openai/whisper-tiny interviews --language ja --times",
        ],
    ),
    Command(
        "embed",
        embedding.add_embed,
        "compute a sentence embedding for each line of text",
        """Compute a sentence embedding for each line of text, and write them to a NumPy file. The input is streamed.

        The model's sentence-transformers files set the pooling, normalisation, lower-casing, default prompt, vector
        width and maximum length. Longer lines are truncated, with a warning. A model without those files uses mean
        pooling.""",
        ["fastseq embed sentence-transformers/all-MiniLM-L6-v2 lines.txt --out vectors.npy"],
    ),
    Command(
        "evaluate",
        evaluation.add_evaluate,
        "evaluate a model on test data",
        """Evaluate a model on test data. For a translator, give --src and --tgt to get BLEU and chrF, with their
        sacreBLEU signatures. For a language model, give --text to get the loss per token and the perplexity.

        With --test, give examples in a format that finetune reads. A language model or a T5 reports its loss on the
        answers, or its preference accuracy. A classifier reports accuracy and F1, a regression model or a reranker
        correlations, a tagger span F1, and an embedder recall at 1, 5 and 10. A Whisper reports its word error rate.
        The labels must be ones that the model
        knows. By default, the examples are read as they were when the model was fine-tuned.""",
        [
            "fastseq evaluate en-de --src test.en --tgt test.de",
            "fastseq evaluate novel --text other.txt",
            "fastseq evaluate router --test test.csv",
        ],
    ),
    Command(
        "quantize",
        exporting.add_quantize,
        "save a model with int8 or int4 weights",
        """Quantise a model's weights, and save it to a folder that loads without being quantised again. An adapter is
        merged first. Only fastseq can open the result. Keep the original for full fine-tuning and for export.""",
        ["fastseq quantize HuggingFaceTB/SmolLM2-135M-Instruct --weights int4 --out small"],
    ),
    Command(
        "export",
        exporting.add_export,
        "save a model for Hugging Face transformers, or for llama.cpp",
        """Save a model and its tokenizer in float32, as a folder that Hugging Face transformers loads. An adapter is
        merged into its base model. A model that transformers has no class for is refused.

        If --out ends in .gguf, write one GGUF file for llama.cpp and Ollama instead. The model must be a Llama, a Qwen
        or a SmolLM.""",
        ["fastseq export tuned --out tuned-hf", "fastseq export tuned --out tuned.gguf --weights int8"],
    ),
]
