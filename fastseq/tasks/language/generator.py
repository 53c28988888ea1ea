"""`TextGenerator`, which generates and evaluates text with a language model."""

import math
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.data.completions import CompletionMaker
from fastseq.data.preferences import PreferenceMaker
from fastseq.data.records import Rows
from fastseq.data.running_text import TextBatches, mapped_ids, read_chunks, unknown_fraction
from fastseq.files import StrPath, write_atomically, write_json
from fastseq.generation.engine import CACHE_MB, MAX_BATCH, Engine, vocab_size_of
from fastseq.io import layout
from fastseq.io.parsing import Json
from fastseq.io.source import source_of
from fastseq.layers.modes import inferring
from fastseq.layers.state import is_stateful, own_state
from fastseq.models.smolvlm import SmolVLM
from fastseq.notices import adding_up_notices
from fastseq.tasks.base import LANGUAGE_MODEL, Task
from fastseq.tasks.language.image_examples import ImageChatMaker
from fastseq.tasks.language.outputs import Completion, Output, notify_if_cut, stream_outputs, stream_text
from fastseq.tasks.language.prompter import Prompt, Prompter, only_text
from fastseq.tasks.scoring import EVAL_BATCH_TOKENS, PreferenceScore, RowScore, score_examples, score_preferences
from fastseq.tasks.vision.tiles import LARGEST_EDGE, Tiler, tiler_for
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.report import as_text
from fastseq.training.steps import finite, summed_loss

LONGEST_WINDOW = 2048  # the longest window in which a checkpoint is evaluated by default
LONGEST_WITH_IMAGES = 4096  # the default limit of an example, which has room for three images
DEFAULT_TOKENS = 100
DEFAULT_TIME_SIZE = 64  # for a model whose context has no limit
MIN_STREAM_TOKENS = 5000  # tokens per parallel stream of text. A stateful model starts each stream with no state.


class TextScore(NamedTuple):
    loss: float  # nats per token
    perplexity: float
    tokens: int
    unknown: float  # the fraction of the tokens that the vocabulary lacks
    window: int | None  # the most tokens of context that a stateless model sees

    def __str__(self) -> str:
        line = f"loss {as_text(self.loss, 4)}, perplexity {self.perplexity:.2f}, over {self.tokens:,} tokens"
        line += f" in windows of {self.window:,}" if self.window else ""
        return f"{line}, {self.unknown:.1%} of them unknown" if self.unknown else line


def scoring_batches(model: Any, ids: Any, time_size: int) -> Any:
    streams = EVAL_BATCH_TOKENS // time_size
    if is_stateful(model):
        streams = min(streams, len(ids) // MIN_STREAM_TOKENS)
    return TextBatches(ids, max(streams, 1), time_size).once()


class TextGenerator(Task):
    """Generate and evaluate text with a language model and its tokenizer.

    Open one with `TextGenerator.load`, or train one with `train_lm` or `finetune`. See :doc:`/docs/language`.

    Parameters
    ----------
    model : Layer
        A `LanguageModel`, such as a `GPT` or a `Llama`, or a recurrent one, such as a `BetterRnnlm`.
    tokenizer : Tokenizer
        It may not have more tokens than the model's vocabulary.
    time_size : int, optional
        The number of tokens that `evaluate` reads at a time. The default is the value saved with the model. Without
        one, it is the model's `max_len` up to 2,048, or 64 if the model has no limit.

    Attributes
    ----------
    model : Layer
    tokenizer : Tokenizer
    time_size : int
    speculate : bool
        Whether generation uses speculative decoding, which is true by default. See `Engine`.
    draft : TextGenerator or None
        Assign a smaller model with the same vocabulary, to use it as the draft model of speculative decoding.

    See Also
    --------
    Chat : Hold a conversation, using the model's chat template.
    sample : Generate token ids instead of text.

    Examples
    --------
    Wrap a model of your own. This one is untrained, so it writes ten random tokens.

    >>> tokenizer = fastseq.Tokenizer.train(["to be or not to be"], "char")
    >>> model = fastseq.GPT(len(tokenizer), d_model=16, n_heads=2, n_layers=1, d_ff=32)
    >>> generator = fastseq.TextGenerator(model, tokenizer)
    >>> text = generator.generate("to be", max_tokens=10, end_id=None)
    """

    _kind = LANGUAGE_MODEL
    speculate = True
    draft: "TextGenerator | None" = None

    def __init__(self, model: Any, tokenizer: Tokenizer, time_size: int | None = None) -> None:
        if len(tokenizer) > vocab_size_of(model):
            raise ValueError(f"the tokenizer has {len(tokenizer):,} tokens, but the model {vocab_size_of(model):,}")
        super().__init__(model, tokenizer)
        longest = getattr(model, "max_len", None)
        usual = self._saved.get("time_size") or min(longest or DEFAULT_TIME_SIZE, LONGEST_WINDOW)
        self.time_size = checks.whole_number("time_size", usual if time_size is None else time_size, 1)
        if self.time_size > (longest or math.inf):
            raise ValueError(f"time_size is {self.time_size:,}, but the model's max_len is {longest:,}")

    @property
    def image_size(self) -> int:
        """The length in pixels to which a vision-language model resizes an image's longer side. You may set it."""
        return self._tiler().config["size"]["longest_edge"]

    @image_size.setter
    def image_size(self, pixels: int) -> None:
        size = {"longest_edge": checks.whole_number("image_size", pixels, 1, LARGEST_EDGE)}
        self._model.preprocessing = self._tiler().config | {"size": size}

    def _tiler(self) -> Tiler:
        if (tiler := tiler_for(self._model, self.tokenizer)) is None:
            raise ValueError(f"this {type(self._model).__name__} reads only text, so it has no image size")
        return tiler

    def _stage(self, staging: Path, **config: object) -> None:
        self._saved["time_size"] = self.time_size
        source_of(self._model).config.setdefault("bos_token_id", self.tokenizer.start_id)
        super()._stage(staging)
        if tiler := tiler_for(self._model, self.tokenizer):  # transformers' processor has files of its own
            self._model.preprocessing = tiler.config
            write_json(staging / layout.PROCESSOR, tiler.processor_config())
            if self.tokenizer.chat_template is not None:
                write_atomically(staging / layout.CHAT_TEMPLATE, self.tokenizer.chat_template.encode())

    def _why_not_portable(self) -> str | None:
        if getattr(self._model, "model_type", None) == "qwen2" and self.tokenizer._is_trained():
            return "transformers loads any 'qwen2' with Qwen's tokenizer, not this one; train a 'llama' or 'qwen3'"
        return super()._why_not_portable()

    def _generation(self) -> Json:
        """Returns the `sample_stream` options that the model and its tokenizer specify."""
        options = dict(super()._generation() or {})
        ends = [*np.ravel([] if options.get("end_id") is None else options["end_id"]).tolist(), self.tokenizer.end_id]
        return options | {"end_id": list(dict.fromkeys(ends))}

    def _unseen_ids(self) -> list[int]:
        return self._generation().get("skip_ids", self.tokenizer._unseen_special_ids())

    def _skip_unseen(self, seen: Container[int]) -> None:
        """Makes sampling skip the special tokens that the model has never been trained on."""
        self._model.generation = self._generation() | {"skip_ids": [i for i in self._unseen_ids() if i not in seen]}

    def _check_vocabulary_of(self, other: "TextGenerator | None", name: str) -> None:
        if other is not None and other.tokenizer._inner.get_vocab() != self.tokenizer._inner.get_vocab():
            raise ValueError(f"{name} must have the same vocabulary as the model")

    def _prompter(self, max_batch: int = MAX_BATCH, cache_mb: float = CACHE_MB) -> Prompter:
        """Returns a prompter with a new engine, whose cache cannot be from other weights."""
        draft = self.draft if self.speculate else None
        if draft is not None and not isinstance(draft, TextGenerator):
            raise TypeError(f"draft must be a TextGenerator, not a {type(draft).__name__}")
        self._check_vocabulary_of(draft, "the draft model")
        drafter = draft and draft._model
        engine = Engine(self._model, max_batch=max_batch, cache_mb=cache_mb, speculate=self.speculate, draft=drafter)
        return Prompter(engine, self.tokenizer, self._generation())

    def _finished_outputs(self, prompts: Iterable[Prompt], max_tokens: int, options: Json) -> list[Output]:
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise TypeError(f"prompts must be a list of strings or of chats, not {type(prompts).__name__}")
        options = options | {"seed": checks.seed(options.get("seed"))}
        with inferring(self._model):
            prompter = self._prompter()
            with adding_up_notices():
                outputs = [prompter.output(prompt, max_tokens, options, i) for i, prompt in enumerate(prompts)]
            for _ in stream_outputs(prompter.engine, outputs):
                pass
        return outputs

    def stream(self, prompt: Prompt = "", max_tokens: int = DEFAULT_TOKENS, **options: Any) -> Iterator[str]:
        """Generate as `generate` does, but yield the text in pieces as it is produced.

        A character that spans several tokens is yielded once it is complete. It is dropped if generation stops before
        that.
        """
        prompter = self._prompter()
        return stream_text(prompter.engine, prompter.output(prompt, max_tokens, only_text(options)))

    def generate(self, prompt: Prompt = "", max_tokens: int = DEFAULT_TOKENS, **options: Any) -> str:
        """Return the text that follows a prompt, or the answer to a chat.

        Generation stops at EOS, at a stop string or after `max_tokens` tokens. Reaching that limit gives a
        `TextWarning`, if the model could have produced EOS. See :doc:`/docs/generation`.

        Parameters
        ----------
        prompt : str or list of dict, default ""
            The text to continue, or the messages of a chat. A text gets BOS if the tokenizer's template has it, but no
            chat template. An empty text stands for BOS or EOS, or for a line feed if the model was trained on neither.
        max_tokens : int, default 100
            The maximum number of tokens to generate.
        **options
            The sampling options of `sample_stream`, such as `temperature`, `top_p` and `seed`. Their defaults come from
            ``model.generation``, and a chat is answered greedily unless they ask for sampling. There are also these:

            images : list
                For a vision-language model, the images that a `prompt` of text asks about, as file names, Pillow
                images or arrays. They go through the chat template together. See :doc:`/docs/vision_language`.
            stop : str or list of str
                End the output before the first of these strings.
            json_schema : dict
                Hold the output to JSON that fits this schema.
            regex : str
                Hold the whole output to this regular expression.
            choices : list of str
                Hold the output to one of these strings.
            template_variables : dict
                Variables for the chat template, such as ``{"enable_thinking": False}``.
            special : bool, default False
                Read special tokens in the prompt as those tokens, and not as plain text.
            truncate : bool, default False
                Read only the end of a prompt that is longer than the model's `max_len`.

        Returns
        -------
        str
            The new text, without the prompt.
        """
        with inferring(self._model):
            return "".join(self.stream(prompt, max_tokens, **options))

    def generate_batch(self, prompts: Iterable[Prompt], max_tokens: int = DEFAULT_TOKENS, **options: Any) -> list[str]:
        """Run `generate` on a batch of texts or chats of any lengths, and return a list of the new texts."""
        outputs = self._finished_outputs(prompts, max_tokens, only_text(options))
        notify_if_cut(outputs)
        return [output.completion().text for output in outputs]

    def complete(self, prompts: Iterable[Prompt], max_tokens: int = DEFAULT_TOKENS, **options: Any) -> list[Completion]:
        """Run `generate_batch`, and return each text with its finish reason, log-probabilities and tool calls.

        Parameters
        ----------
        prompts : list of str, or list of list of dict
            The texts to continue, or the chats to answer.
        max_tokens : int, default 100
            The maximum number of tokens in each output.
        **options
            The options of `generate`, and these:

            logprobs : int
                Report each token's log-probability, and this many of the most likely alternatives, from 0 to 100.
            tools : list of dict
                The functions that the model may call, in OpenAI's format.
            tool_choice : {"auto", "required", "none"} or dict, default "auto"
                Whether it must call one. A dict such as ``{"name": "get_weather"}`` names the one that it must call.
            parallel_tool_calls : bool, default True
                Whether an answer may have several calls.

        Returns
        -------
        list of Completion
        """
        return [output.completion() for output in self._finished_outputs(prompts, max_tokens, options)]

    def evaluate(
        self, path: StrPath, encoding: str = "utf-8", mem_len: int | None = None, *, special: bool | None = None
    ) -> TextScore:
        """Measure the loss and the perplexity on a text file.

        Every token but the first is predicted, and no special tokens are added. A stateless model, such as a `GPT` or
        a `Llama`, reads separate windows of `time_size` tokens. A Transformer-XL or an LSTM carries its state through
        the text, which is split into at most ``2048 // time_size`` parallel streams of 5,000 tokens or more.

        Parameters
        ----------
        path : str or path
        encoding : str, default "utf-8"
            The encoding of the file.
        mem_len : int, optional
            For a `TransformerXL`, the memory length to use in place of the model's.
        special : bool, optional
            Read special tokens in the text as those tokens. By default, the text is read as it was in training.

        Returns
        -------
        named tuple
            It has the mean `loss` in nats per token, the `perplexity` and the number of `tokens`. `unknown` is the
            fraction of tokens that the vocabulary lacks. `window` is the window length, or None for a stateful model.
        """
        model = self._model
        if mem_len is not None and not hasattr(model, "mem_len"):
            raise ValueError(f"mem_len is for a TransformerXL, but the model is a {type(model).__name__}")
        special = bool(self._saved.get("data", {}).get("special")) if special is None else special
        ids = mapped_ids(read_chunks(path, encoding), self.tokenizer, special=special)
        if len(ids) < 2:
            raise ValueError(f"{path} is empty, or has only one token")
        steps = min(checks.whole_number("time_size", self.time_size, 1), len(ids) - 1)
        original = getattr(model, "mem_len", None)
        try:
            if mem_len is not None:
                model.mem_len = mem_len
            with own_state(model):
                total, tokens = summed_loss(model, scoring_batches(model, ids, steps))
        finally:
            if mem_len is not None:
                model.mem_len = original
        loss = finite("loss", total / tokens)
        perplexity = math.exp(loss) if loss < 700 else math.inf
        window = None if is_stateful(model) else steps
        return TextScore(loss, perplexity, tokens, unknown_fraction(ids, self.tokenizer), window)

    def _maker(self, max_length: int | None, special: bool | None, chat: bool) -> CompletionMaker:
        if is_stateful(self._model):
            kind = type(self._model).__name__
            raise ValueError(f"a {kind} carries a state between sequences, so it needs plain text: `train lm --init`")
        longest = self._model.max_len or LONGEST_WINDOW
        reads_images = isinstance(self._model, SmolVLM)
        usual = LONGEST_WITH_IMAGES if reads_images else LONGEST_WINDOW
        limit = checks.whole_number("max_length", max_length or min(longest, usual), 1, longest)
        arguments = self.tokenizer, limit, special, self._generation()["end_id"], chat
        return ImageChatMaker(self._model, *arguments) if reads_images else CompletionMaker(*arguments)

    def evaluate_rows(
        self,
        rows: Rows,
        encoding: str = "utf-8",
        *,
        chat: bool | None = None,
        special: bool | None = None,
        max_length: int | None = None,
    ) -> RowScore:
        """Measure the loss on the answers of fine-tuning examples.

        `chat`, `special` and `max_length` default to the values that the model was fine-tuned with.

        Parameters
        ----------
        rows : str, path or iterable of dict
            The examples, in a format that `finetune` reads.
        encoding : str, default "utf-8"
            The encoding of the file.
        chat : bool, optional
            Turn each prompt and completion into two messages in the chat template.
        special : bool, optional
            Read special tokens in the examples as those tokens.
        max_length : int, optional
            The maximum number of tokens in an example.

        Returns
        -------
        named tuple
            It has the mean `loss` in nats per token, and the numbers of `tokens` and examples (`rows`) that it covers.
            `left_out` counts the examples that were skipped, such as those that were too long.
        """
        return score_examples(self._model, self._tuned_maker(max_length, special, chat), rows, encoding)

    def evaluate_preferences(
        self,
        rows: Rows,
        encoding: str = "utf-8",
        *,
        reference: "TextGenerator | None" = None,
        chat: bool | None = None,
        special: bool | None = None,
        max_length: int | None = None,
    ) -> PreferenceScore:
        """Measure how often the model prefers the chosen answer to the rejected one.

        Parameters
        ----------
        rows : str, path or iterable of dict
            The preferences, in a format that `finetune` reads.
        encoding : str, default "utf-8"
            The encoding of the file.
        reference : TextGenerator, optional
            The model that DPO started from.
        chat, special, max_length
            As for `evaluate_rows`.

        Returns
        -------
        named tuple
            `accuracy` is the fraction of the pairs in which the chosen answer's log-probability has risen more above
            the reference's than the rejected one's has. It is None without a reference. `likelier` is the fraction in
            which the chosen answer is the more probable. `rows` and `left_out` count the examples.
        """
        self._check_vocabulary_of(reference, "the reference")
        maker = PreferenceMaker(self._tuned_maker(max_length, special, chat))
        return score_preferences(self._model, reference and reference._model, maker, rows, encoding)

    def _tuned_maker(self, max_length: int | None, special: bool | None, chat: bool | None) -> CompletionMaker:
        tuned = self._saved.get("data", {})
        special = tuned.get("special") if special is None else special
        maker = self._maker(max_length or tuned.get("max_length"), special, tuned.get("chat") if chat is None else chat)
        maker.only_texts = tuned.get("task") == "text" and not chat
        return maker
