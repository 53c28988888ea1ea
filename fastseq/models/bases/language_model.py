"""`LanguageModel`: from ids to the logits of the ids that follow."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, on_device_of, to_cpu
from fastseq.generation.decoding import CachedDecoding
from fastseq.layers.affine import Affine
from fastseq.layers.base import backward_through, needs_backward
from fastseq.layers.declarations import is_tokenwise
from fastseq.layers.helpers import Like, derived
from fastseq.layers.image_tokens import ImageTokens
from fastseq.layers.log_probabilities import TokenLogProbabilities
from fastseq.layers.loss import TimeSoftmaxWithLoss
from fastseq.layers.loss_terms import AuxiliaryLosses, skipping_tokens
from fastseq.layers.modes import no_backward, no_dropout, saves_for_backward
from fastseq.layers.sequences import Sequences
from fastseq.layers.shared_prefixes import Gather, can_share_prefixes, find_shared_prefixes
from fastseq.layers.state import CarriesState
from fastseq.layers.tree import AnyLayer, children, layers_in
from fastseq.models.bases.model import TokenModel, beside, dropout_if


class Tokens(NamedTuple):
    ids: Array  # (R,): the real ones, packed
    seq: Sequences


class ScoringPass(NamedTuple):
    """What `log_probabilities` saves."""

    lookup: AnyLayer
    images: ImageTokens | None
    scored: Gather | None
    output: TokenLogProbabilities
    owners: Array  # the sequence of each scored token
    sequences: int
    like: Like


class DecoderModel(TokenModel):
    """A model that generates tokens. Training, `predict` and decoding all run its `decoder_forward`."""

    _declarations_describe = "decoder_forward"
    _encoder_only: ClassVar[tuple[str, ...]] = ()  # the children that `decoder_forward` never runs

    def decoder_forward(self, x: Array, seq: Sequences, needs_dx: bool) -> Array:
        """Return the last hidden states (R, D) of the packed embeddings `x` (R, D).

        No token may depend on a later one. `seq` is the `Sequences` of the batch, and `needs_dx` says whether
        `decoder_backward` must return a gradient.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define decoder_forward")

    def decoder_backward(self, dhs: Array) -> Array | None:
        """Fill the decoder's `grads`, and return the gradient of `x` given `dhs` (R, D).

        It may return None if `needs_dx` was false.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define decoder_backward")

    def _embedded(self, lookup: AnyLayer, images: ImageTokens | None, ids: Array, seq: Sequences) -> Array:
        """Return the embeddings (R, D) of the packed ids (R,), some of which may stand for rows of `images`."""
        if images is None:
            return self.call(lookup, ids, seq=seq, needs_dx=False)
        return images.forward(self.call(lookup, images.for_table(ids), seq=seq, needs_dx=False), ids)

    def decoder_layers(self) -> list[AnyLayer]:
        """Return the children that `decoder_forward` may run.

        :meta private:
        """
        others = "table", "output_layer", "loss_layer", *self._encoder_only
        return [layer for name, layer in children(self).items() if name not in others]


class LanguageModel(DecoderModel, CarriesState):
    """A model that predicts the next token, around a body of your choice.

    ::

        hs     = body(table(xs))
        logits = output_layer(hs)        # or hs @ table.W.T, if there is no output layer

    It supplies `predict`, decoding with a KV cache, and a loss that is fused with the output layer. It works with
    `fit`, `sample`, `RnnlmTrainer` and `eval_perplexity`.

    It is also the base class of `GPT`, `Llama` and `TransformerXL`. A subclass that has no `body` sets `table` and
    `loss_layer`, and writes `decoder_forward` and `decoder_backward`. It then sets `uses_cache`, `replayable` and
    `tokenwise` as any layer would. See :doc:`/docs/extending`.

    Parameters
    ----------
    table : Layer
        The token embedding, usually a `TokenTable`.
    body : Layer
        Any layer from packed tokens (R, D) to (R, D) in which no token depends on a later one.
    output_layer : Layer, optional
        A layer from (R, D) to the logits (R, V). By default the output is tied to `table`.
    max_len : int, optional
        The maximum number of tokens in a sequence. The default is the limit of any `LearnedPositions` in the body.

    Attributes
    ----------
    table, body, output_layer : Layer
        The layers that were passed in.
    loss_layer : TimeSoftmaxWithLoss
        The cross-entropy loss.
    image_encoder : Layer or None
        Assign a layer from images (M, C, height, width) to embeddings (M, K, D) to make the model read images.
    image_token_id : int
        With an `image_encoder`, the token that holds the place of each of those embeddings in a text.

    Examples
    --------
    >>> fresh = fastseq.Fresh(16)
    >>> body = fastseq.Residual(fresh.attention(2, causal=True), fresh.norm())
    >>> model = fastseq.LanguageModel(fresh.table(10), body)
    >>> model.predict([[1, 2, 3]]).shape
    (1, 3, 10)
    """

    uses_cache = True
    replayable = True
    tokenwise = True
    image_encoder: AnyLayer | None = None
    image_token_id: int
    unadapted_layers = ("image_encoder.*",)  # a backward pass through it would take most of the time and memory
    _encoder_only = ("image_encoder",)

    def __init__(
        self, table: AnyLayer, body: AnyLayer, output_layer: AnyLayer | None = None, *, max_len: int | None = None
    ) -> None:
        for name, layer in ("table", table), ("body", body), ("output_layer", output_layer or table):
            checks.layer(name, layer)
        self.table = table
        self.body: Any = body
        self.output_layer = output_layer
        self.loss_layer = TimeSoftmaxWithLoss()
        if max_len is not None:
            vars(self)["max_len"] = checks.whole_number("max_len", max_len, 1)

    def decoder_forward(self, x: Array, seq: Sequences, needs_dx: bool) -> Array:
        return self._call_last(self.body, x, seq, needs_dx)

    def decoder_backward(self, dhs: Array) -> Array | None:
        return self.body.backward(dhs)

    def forward(
        self,
        xs: ArrayLike,
        ts: ArrayLike,
        train_flg: bool = True,
        lengths: ArrayLike | None = None,
        images: ArrayLike | None = None,
    ) -> np.float64:
        """Return the mean cross-entropy loss of predicting `ts` from `xs`.

        A prefix that several sequences share, such as a system prompt, is computed only once. That needs dropout to be
        off, and every layer to be `tokenwise` or a causal `MultiHeadAttention`.

        Parameters
        ----------
        xs : int array of shape (N, T)
            The input ids.
        ts : int array of shape (N, T)
            The id that follows each of `xs`. A label of -1 is ignored.
        train_flg : bool, default True
            If false, no dropout is applied.
        lengths : int array of shape (N,), optional
            The number of real tokens in each sequence. The padding after them costs no computation and has no effect.
        images : array of shape (M, C, height, width), optional
            For a model with an `image_encoder`: the images that fill the image tokens of `xs`, in order through the
            batch. It may also be their embeddings (M, K, D) from `embed_images`, and the encoder then does not run.

        Returns
        -------
        float
        """
        ids, seq = self._tokens(xs, lengths)
        labels = seq.pack(to_cpu(checks.integers("ts", ts, seq.shape)))
        with dropout_if(train_flg, self), AuxiliaryLosses(train_flg) as auxiliary:
            lookup = self._lookup()
            output = self._output_loss()
            output.check_labels(labels, labels.shape)
            self.save_for_backward(None)  # which frees the last pass's arrays
            ids, inserted = self._with_images(ids, images)
            scored = None
            if output._is_fused() and is_tokenwise(self):  # an unfused loss may look at the ignored tokens
                is_scored = labels != self.loss_layer.ignore_label
                ids, seq, scored = self._fewer_tokens(ids, seq, is_scored)
            with skipping_tokens(len(ids) < len(labels)):
                hs = self._hidden_states(lookup, inserted, ids, seq)
            if scored is None:
                loss = output.forward(hs, labels, seq=seq)
            else:
                loss = output.forward(scored.forward(hs), labels[is_scored], seq=Sequences([len(scored.rows)]))
            self.save_for_backward((lookup, inserted, scored, output, auxiliary))
        return loss + auxiliary.total

    def _hidden_states(self, lookup: AnyLayer, images: ImageTokens | None, ids: Array, seq: Sequences) -> Array:
        x = self._embedded(lookup, images, ids, seq)
        return self.decoder_forward(x, seq, needs_backward(self.table, images and images.encoder))

    def _checked_image_encoder(self) -> AnyLayer:
        if self.image_encoder is None:
            raise ValueError(f"this {type(self).__name__} reads only text, so it cannot be given images")
        if not hasattr(self, "image_token_id"):
            raise ValueError("a model with an image_encoder also needs an image_token_id")
        return self.image_encoder

    def _refuse_image_tokens(self, ids: ArrayLike) -> None:
        """Without its image, such a token would be read as an ordinary one, and the model would make the image up."""
        if self.image_encoder is not None and np.any(
            to_cpu(checks.array("xs", ids)) == getattr(self, "image_token_id", None)
        ):
            raise ValueError("the text has image tokens, but no images; give those to forward, predict or Engine.add")

    def embed_images(self, pixels: ArrayLike) -> Array:
        """Return the embeddings (M, K, D) of the images `pixels` (M, C, height, width), without dropout.

        Nothing is kept for `backward`. If the `image_encoder` is frozen, compute these once, and train on them.
        """
        encoder = self._checked_image_encoder()
        pixels = checks.floats("pixels", pixels, ("M", "C", "H", "W"))
        with no_backward(), no_dropout(encoder):  # one image at a time, so that the memory does not grow with M
            found = [self._encoded(encoder, pixels[m : m + 1]) for m in range(max(len(pixels), 1))]
        return array_module(found[0]).concatenate(found)

    def _encoded(self, encoder: AnyLayer, pixels: Array) -> Array:
        embeddings = self.call(encoder, beside(self.table.params[0], pixels), needs_dx=False)
        return checks.floats("the result of image_encoder", embeddings, (len(pixels), "K", "D"))

    def _with_images(self, ids: Array, images: ArrayLike | None) -> tuple[Array, ImageTokens | None]:
        """Run the image encoder. Return the ids with their image tokens numbered, and those tokens' embeddings."""
        if images is None:
            self._refuse_image_tokens(ids)
            return ids, None
        encoder = self._checked_image_encoder()
        images = checks.floats("images", images)
        trains = images.ndim != 3 and saves_for_backward() and needs_backward(encoder)
        if images.ndim == 3:
            embeddings = beside(self.table.params[0], images)
        elif trains:
            embeddings = self._encoded(encoder, checks.floats("images", images, ("M", "C", "H", "W")))
        else:
            embeddings = self.embed_images(images)
        inserted = ImageTokens(embeddings, self.vocab_size, self.image_token_id, encoder if trains else None)
        return inserted.numbered(ids), inserted

    def _can_share_prefixes(self) -> bool:
        layers = self.table, *self.decoder_layers()
        return is_tokenwise(self) and self._output_loss()._is_fused() and can_share_prefixes(*layers)

    def _fewer_tokens(self, ids: Array, seq: Sequences, is_scored: Array) -> tuple[Array, Sequences, Gather | None]:
        """Return the ids to compute, their layout, and how to take the scored tokens from them unless that is all."""
        rows = np.flatnonzero(is_scored)
        shared = find_shared_prefixes(ids, seq)
        if shared is not None and self._can_share_prefixes():
            rows = shared.gather.rows[rows]
            kept_ids = np.empty(shared.rows, ids.dtype)
            kept_ids[shared.gather.rows] = ids
            ids = kept_ids
            seq = shared
        elif is_scored.all():
            return ids, seq, None
        seq._needed = seq.subset(rows)
        return ids, seq, Gather(rows, seq.rows)

    def backward(self, dout: float = 1) -> None:
        """Fill `grads` with the gradient of the last `forward`'s loss, multiplied by `dout`."""
        if isinstance(saved := self.saved_for_backward(), ScoringPass):
            raise RuntimeError(f"{type(self).__name__}.backward needs forward just before it, not log_probabilities")
        lookup, images, scored, output, auxiliary = saved
        auxiliary.dout = checks.number("dout", dout)
        self._backward_from(output.backward(dout), scored, images, lookup)

    def _backward_from(self, dhs: Array, scored: Gather | None, images: ImageTokens | None, lookup: AnyLayer) -> None:
        if scored is not None:
            dhs = scored.backward(dhs)
        dx = self.decoder_backward(dhs)
        if images is not None and dx is not None:
            dx = images.backward(dx)
        backward_through(dx, lookup)

    def log_probabilities(
        self,
        xs: ArrayLike,
        ts: ArrayLike,
        lengths: ArrayLike | None = None,
        train_flg: bool = False,
        images: ArrayLike | None = None,
    ) -> Array:
        """Return the log-probability of each sequence's labels, which is the sum over its tokens.

        Use it with `log_probabilities_backward` to train on an objective of your own. As in `forward`, the output layer
        is fused with the softmax, and a prefix that several sequences share is computed once.

        Parameters
        ----------
        xs : int array of shape (N, T)
            The input ids.
        ts : int array of shape (N, T)
            The id that follows each of `xs`. A label of -1 is ignored, as those of a prompt should be.
        lengths : int array of shape (N,), optional
            The number of real tokens in each sequence.
        train_flg : bool, default False
            If true, dropout is applied.
        images : array, optional
            As for `forward`.

        Returns
        -------
        float64 array of shape (N,)
            It is a NumPy array on any device.
        """
        ids, seq = self._tokens(xs, lengths)
        labels = seq.pack(to_cpu(checks.integers("ts", ts, seq.shape)))
        is_scored = labels != getattr(self.loss_layer, "ignore_label", -1)
        labels = checks.host_ids("ts", labels[is_scored], self.vocab_size)
        N = len(seq.lengths)
        owners = np.arange(N).repeat(seq.lengths)[is_scored]
        with dropout_if(train_flg, self):
            lookup = self._lookup()
            output = TokenLogProbabilities(self._output())
            self.save_for_backward(None)
            ids, inserted = self._with_images(ids, images)
            scored: Gather | None = Gather(np.flatnonzero(is_scored), seq.rows)
            if is_tokenwise(self):
                ids, seq, scored = self._fewer_tokens(ids, seq, is_scored)
            with skipping_tokens(len(ids) < len(is_scored)):
                hs = self._hidden_states(lookup, inserted, ids, seq)
            by_token = output.forward(hs if scored is None else scored.forward(hs), labels)
            self.save_for_backward(ScoringPass(lookup, inserted, scored, output, owners, N, Like.of(by_token)))
        return np.bincount(owners, to_cpu(by_token), N).astype(np.float64)

    def log_probabilities_backward(self, dout: ArrayLike) -> None:
        """Fill `grads`, given the gradient `dout` (N,) of your loss with respect to each of `log_probabilities`."""
        last = self.saved_for_backward() if self.ran_at else None
        if not isinstance(last, ScoringPass):
            raise RuntimeError(f"{type(self).__name__}.log_probabilities_backward needs log_probabilities before it")
        weights = to_cpu(checks.floats("dout", dout, (last.sequences,)))[last.owners]
        weights = last.like.checked("dout", on_device_of(last.like.sample, weights))
        self._backward_from(last.output.backward(weights), last.scored, last.images, last.lookup)

    def predict(self, xs: ArrayLike, lengths: ArrayLike | None = None, images: ArrayLike | None = None) -> Array:
        """Return the logits (N, T, V) of the token after each of the ids `xs` (N, T), without dropout.

        `lengths` (N,) may give the number of real tokens in each sequence. The logits are zero at padding. `images`
        is as for `forward`.
        """
        ids, seq = self._tokens(xs, lengths)
        with no_dropout(self):
            self.save_for_backward(None)
            with no_backward():
                ids, inserted = self._with_images(ids, images)
            hs = self._hidden_states(self.table, inserted, ids, seq)
            return seq.unpack(self.call(self._output(), hs, seq=seq))

    def start_decoding(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> CachedDecoding:
        """Return the decoding state that `sample` and the searches use to continue the prompts `xs` (N, T).

        `lengths` (N,) may give the length of each prompt. The model's own state is not changed.

        The result starts with one hypothesis for each prompt. Its ``step(ids)`` feeds each hypothesis one id and
        returns the next logits, and its ``select(rows)`` continues with the given hypotheses. Its ``step_to(xs)`` takes
        whole sequences, and runs the model only on the tokens that are new.
        """
        self._refuse_image_tokens(xs)
        return CachedDecoding(self, xs, lengths)

    def _tokens(self, xs: ArrayLike, lengths: ArrayLike | None) -> Tokens:
        xs = to_cpu(checks.integers("xs", xs, ("N", "T")))
        seq = Sequences.of(xs, lengths)
        ids = checks.host_ids("xs", seq.pack(xs), self.vocab_size)
        if isinstance(self.output_layer, Affine):
            checks.shape("the W of output_layer", self.output_layer.params[0], ("D", self.vocab_size))
        limit = self.max_len
        if limit is not None and (longest := seq.lengths.max(initial=0)) > limit:
            raise ValueError(f"xs has a sequence of {longest:,} tokens, but max_len is {limit:,}")
        return Tokens(ids, seq)

    @derived
    def max_len(self) -> int | None:
        """The maximum number of tokens in a sequence, or None if there is no limit."""
        limits = [getattr(layer, "max_len", None) for layer in layers_in(*self.decoder_layers())]
        return min(filter(None, limits), default=None)
