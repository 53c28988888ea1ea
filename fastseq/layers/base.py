"""`Layer`, the base class of every layer and model."""

import weakref
from collections.abc import Callable, Iterable, MutableSequence, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from fastseq import checks
from fastseq.backends.compressed import CompressedWeight
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module
from fastseq.layers import tree
from fastseq.layers.arrays import find_tied_paths, restore_ties, widen
from fastseq.layers.declarations import drop_outdated_declarations, fuses, keywords_of
from fastseq.layers.modes import layers_with_flag, saves_for_backward, set_flags
from fastseq.layers.tree import AnyLayer
from fastseq.layers.weight_lists import (
    WeightListAttribute,
    clear_gradients_before,
    frozen_positions,
    own_lists,
    relist,
    tick,
    weights_of,
)
from fastseq.optim.frozen import frozen_gradient, is_frozen
from fastseq.optim.gradients import merge_ties, without_frozen
from fastseq.optim.ties import find_ties

if TYPE_CHECKING:
    from fastseq.layers.sequences import Sequences

Remake = Callable[[], Array]  # computes a layer's input again, so that the layer need not keep it for backward
PackedCall = tuple[AnyLayer, Array, "Sequences"]
# For `check_gradients` and `capture`: it collects each layer that is called on packed tokens, with its input.
packed_calls: ContextVar[MutableSequence[PackedCall] | None] = ContextVar("packed_calls", default=None)
LAST_FORWARD = "ran_at", "_saved", "_children_ran_at", "_went_backward", "_lost_a_forward"
OWN_WEIGHTS = "_own_params", "_own_grads", "_weight_names"


class Trainable(NamedTuple):
    params: list[Array]
    grads: list[Array]


class Bookkeeping:
    """The slots for a layer's internal state, so that ``vars(layer)`` has only its settings and children."""

    __slots__ = (
        *LAST_FORWARD, *OWN_WEIGHTS, "_backward_at", "_backward_of", "_grads_read_at", "_thread_locks",
        "__dict__", "__weakref__",
    )  # fmt: skip


class Layer(Bookkeeping):
    """The base class of every layer and model.

    A layer has the book's interface. `forward` computes the output. `backward` takes the gradient of that output, fills
    `grads`, and returns the gradient of the input. An optimizer then updates `params` in place.

    To write a layer, subclass `Layer`, pass its weights to ``super().__init__`` by name, and define `forward` and
    `backward`. Any layers or models in its attributes, alone or in lists, tuples and dicts, are its *children*. They
    need no registration, and their weights appear in `params` automatically. ``print(layer)`` shows the tree of
    children, with shapes and parameter counts. :doc:`/docs/extending` is the guide to writing layers.

    Parameters
    ----------
    **own_weights : array or None
        The layer's own weights, by name, in the order that `params` will list them. The arrays are not copied. A
        weight of None, such as an absent bias, is left out. A layer with no weights of its own need not call
        ``__init__``.

    Attributes
    ----------
    params : list of arrays
        The layer's own weights, followed by those of its children. The list is gathered each time it is read. It has
        the original arrays, so a change in place takes effect at the next `forward`. An array in an ordinary
        attribute is not a weight: it is neither trained nor saved.
    grads : list of arrays
        The gradient of each of `params`, in the same order. The arrays exist from construction, and each `backward`
        overwrites them. The gradient is zero for a weight that is frozen, or whose layer did not run in the last pass.
    uses_cache : bool, default False
        Set this to True if a `forward` that takes `seq` works with a KV cache. While decoding, such a layer gets only
        the newest tokens. It must keep what it needs of the earlier ones in ``seq.cache.states[self]``, or leave all
        mixing of tokens to its children. If any layer that takes `seq` does not set it, the model still decodes
        correctly, but reads the whole sequence again for each token. A layer that takes no `seq` need not set it.
    replayable : bool, default False
        Set this to True if `forward` computes only through its children, `add` and `each_step`, and always runs the
        same layers, whatever its input. Decoding can then record the kernel calls of one step and replay them for later
        steps, which skips the layers' Python code. It does so only if every layer between the embedding and the output
        is replayable. The first replayed step is compared with an ordinary one, and a mismatch raises an error.
        If such a layer takes `seq`, it must also accept a different number of new tokens for each sequence.
    tokenwise : bool, default False
        Set this to True if both passes treat each token alone, apart from what the layer's children do. The layer must
        not use statistics of the batch, add an `AuxiliaryLoss`, or use random numbers. A model may then leave out the
        tokens of a repeated prefix, and those whose output it does not read.
    head_layers : tuple of str, default ()
        Name patterns, relative to this layer, for its task heads, such as a classifier's output layer. By default,
        `add_lora` and `quantize` leave these layers as they are. After `add_lora` a head goes on training, unless its
        weights came from a checkpoint.
    kept_layers : tuple of str, default ()
        Name patterns, relative to this layer, for any other layers that `add_lora` and `quantize` should leave as they
        are. Unlike a head, such a layer is frozen by `add_lora`.
    fuses : frozenset of str, default empty
        The fused operations that `forward` and `backward` support, such as ``"activation"`` for `Affine`. The built-in
        layers use it to choose faster kernels. Your own layers can leave it empty.
    ran_at : int
        When the layer last ran `forward`, on a counter that all layers share and that only rises. Compare two values to
        find which layer ran later. It is 0 before the first `forward`, and is set by `Layer.save_for_backward` or
        `Layer.call`.

    See Also
    --------
    BaseModel : A base class that also saves and loads weights.
    Sequential : Run layers one after another, without writing a `backward`.
    Reuse : Use one layer in several places.
    check_gradients : Test a layer's `backward`.

    Notes
    -----
    **Names.** Every weight and child is named by its path of attributes, such as ``"stack.blocks.0.attention.qkv.W"``.
    An index or a dict key is one part of the path. `Layer.named_params` and `Layer.named_layers` list the names.

    **Name patterns.** `Layer.freeze`, `Layer.unfreeze`, `Layer.replace` and `capture` choose weights or layers by a
    pattern. A pattern is a case-sensitive glob for the whole name, in which ``*`` also matches dots. A pattern that
    matches a layer also matches everything inside that layer::

        "*"                    everything
        "stack.blocks.0"       the first block, and everything in it
        "stack.blocks.[01]"    the first two blocks
        "*.attention"          every layer named attention, in any block
        "*.b"                  every weight named b in a child

    These methods raise a `ValueError` if a pattern other than ``"*"`` matches nothing, since it is probably misspelt.

    **Changing params.** ``layer.params[i] = W`` puts `W` everywhere in the layer that the old array was used. It must
    have the same shape. Adding, removing or moving entries raises a `TypeError`. Use `Layer.freeze` to stop a weight
    from training, and `Layer.replace` to change a layer. A subclass may instead assign `params` and `grads` by hand, as
    the book's models do. It then has exactly the weights that it lists.

    **One forward at a time.** A layer remembers only its last `forward`, and `backward` belongs to that one. To run a
    layer more than once in a pass, wrap each use in a `Reuse`.

    **Declarations and subclasses.** `uses_cache`, `replayable`, `tokenwise` and `fuses` describe one particular
    `forward`. A subclass that overrides `forward` loses them until it sets them again, and so does a layer whose
    `forward` is patched. Overriding `backward` resets only the last two. Any other subclass keeps all four.

    Examples
    --------
    A layer that multiplies each column by a weight:

    >>> class Gain(fastseq.Layer):
    ...     def __init__(self, width):
    ...         super().__init__(gain=np.ones(width, np.float32))
    ...
    ...     def forward(self, x):
    ...         self.save_for_backward(x)
    ...         return x * self.params[0]
    ...
    ...     def backward(self, dout):
    ...         x = self.saved_for_backward()
    ...         self.grads[0][...] = (dout * x).sum(axis=0)
    ...         return dout * self.params[0]
    >>> fastseq.check_gradients(Gain(3), np.random.randn(4, 3))

    The weights of a model are those of its children:

    >>> affine = fastseq.Affine(np.ones((3, 2), np.float32), np.zeros(2, np.float32))
    >>> model = fastseq.Sequential(Gain(3), affine)
    >>> list(model.named_params())
    ['layers.0.gain', 'layers.1.W', 'layers.1.b']
    >>> model.freeze("layers.1")
    >>> print(model)
    Sequential()  [11 parameters, 3 trainable]
      layers.0: Gain(gain: 3)  [3 parameters]
      layers.1: Affine(W: 3 x 2, b: 2)  [8 parameters, 0 trainable]
    """

    params = WeightListAttribute()
    grads = WeightListAttribute()

    uses_cache = False  # whether a `forward` that takes `seq` works from only the newest tokens and `seq.cache`
    replayable = False  # whether `forward` computes only through other layers, `add` and `each_step`
    tokenwise = False  # whether it treats each token alone, apart from what its children do
    fuses: frozenset[str] = frozenset()  # the fused arguments that `forward` and `backward` take
    shares_children = False  # whether other layers may also run its children, as with `Reuse`
    head_layers: tuple[str, ...] = ()  # patterns for its heads, which `add_lora` and `quantize` leave as they are
    kept_layers: tuple[str, ...] = ()  # and for any other layers inside it that they should leave

    _declarations_describe: ClassVar[str] = "forward"
    _gathers_weights: ClassVar[bool] = False  # if so, assigning a list that leaves weights out is refused
    _reads_compressed: ClassVar[bool] = False  # whether its ops take a `CompressedWeight` as it is

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        """Set up the internal state here, because the book's subclasses do not call ``__init__``."""
        layer = super().__new__(cls)
        layer._start()
        return layer

    def _start(self) -> None:
        self._own_params: list[Array] = []
        self._own_grads: list[Array] = []
        self._weight_names: Sequence[str] | None = ()  # None once a subclass makes the two lists by hand
        self.ran_at = 0  # the time of its last forward, on the clock `tick`
        self._saved: Any = None
        self._children_ran_at: tuple[tuple[Any, int], ...] = ()  # of the layers that ran in that forward
        self._went_backward = False  # since that forward
        self._lost_a_forward = False  # whether that forward overwrote one that had had no backward
        self._backward_at = 0  # the time of its last backward
        self._backward_of = 0  # the time of the forward that its last backward belonged to
        self._grads_read_at = 0
        self._thread_locks: dict[int, object] = {}

    def __init__(self, /, **own_weights: Array | None) -> None:
        given = {name: weight for name, weight in own_weights.items() if weight is not None}
        for name, weight in given.items():
            checks.weight(name, weight)
        self._weight_names = tuple(given)
        self._own_params = list(given.values())
        self._own_grads = [_new_gradient(weight) for weight in given.values()]

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        drop_outdated_declarations(cls, cls._declarations_describe)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output, and save what `backward` will need.

        Each subclass defines this method. It must not change its inputs.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        """Fill `grads`, and return the gradient of the input of the last `forward`, given that of its output.

        Each subclass defines this method. It overwrites the arrays in `grads` in place, and does not add to them.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define backward")

    def call(
        self,
        layer: AnyLayer | None,
        x: Any,
        *inputs: object,
        seq: "Sequences | None" = None,
        needs_dx: bool = True,
        remake: Remake | None = None,
        **options: object,
    ) -> Any:
        """Run a child's `forward`, passing only those of the optional arguments that it takes.

        Use this in a subclass's `forward`, so that any layer can be the child, even one written for the book. The child
        gets `seq`, `needs_dx` and this layer's `train_flg` only if its `forward` has a parameter of that name.

        Parameters
        ----------
        layer : Layer or None
            The child. If it is None, `x` is returned unchanged.
        x : array
            The child's first input.
        *inputs
            Any further inputs.
        seq : Sequences, optional
            Says where each sequence lies, if `x` is packed tokens.
        needs_dx : bool, default True
            If False, the child may skip computing the gradient of `x` in its `backward`.
        remake : callable, optional
            A function that computes `x` again. A child that supports it can then save memory by not keeping `x`.
        **options
            Keyword arguments that are always passed on.

        Returns
        -------
        array
            What the child's `forward` returned.

        Raises
        ------
        TypeError
            If the child's `forward` returned None.
        """
        if layer is None:
            return x
        keywords = keywords_of(layer)
        if "seq" in keywords:
            options["seq"] = seq
        if "needs_dx" in keywords:
            options["needs_dx"] = needs_dx
        if "train_flg" in keywords:
            options.setdefault("train_flg", getattr(self, "train_flg", True))
        if remake is not None and fuses(layer, "remake"):
            options["remake"] = remake
        ran_before = getattr(layer, "ran_at", 0)
        try:
            out = layer.forward(x, *inputs, **options)
        except (ValueError, IndexError) as error:
            if seq is not None and "seq" not in keywords:
                error.add_note(f"{type(layer).__name__} got packed tokens (R, D); for (N, T, D), wrap it in OverTime")
            raise
        if out is None:
            raise TypeError(f"{type(layer).__name__}.forward returned None; does it lack a return?")
        if getattr(layer, "ran_at", 0) == ran_before and hasattr(layer, "__dict__"):  # it does not set `ran_at` itself
            layer.ran_at = tick()  # type: ignore[attr-defined]
        if seq is not None and (calls := packed_calls.get()) is not None:
            calls.append((layer, x, seq))
        return out

    def save_for_backward(self, value: object = ()) -> None:
        """Keep a value for `Layer.saved_for_backward`, and record that `forward` has run.

        Call this in a subclass's `forward`, after its children have run. Under `no_backward`, the value is not kept.

        Parameters
        ----------
        value : object, default ()
            Whatever `backward` needs. Use a tuple for several values. None frees what was saved before, so a `forward`
            may begin with ``save_for_backward(None)`` to let that memory be reused.
        """
        if self._saved is not None:
            self._lost_a_forward = not self._went_backward
        self._went_backward = False
        self._saved = value if saves_for_backward() else None
        self._children_ran_at = ()
        held = self.__dict__
        if held and self._saved is not None and not tree.LEAVES.issuperset(map(type, held.values())):
            for child in _watched(self).values():
                if (time := getattr(child, "ran_at", 0)) > self.ran_at:
                    self._children_ran_at += ((child, time),)
        self.ran_at = tick()

    def saved_for_backward(self) -> Any:
        """Return the value that the last `forward` passed to `Layer.save_for_backward`.

        Call this once at the start of a subclass's `backward`. It checks that the saved pass is still valid. It also
        zeroes the gradients of any children that did not run in that pass.

        Returns
        -------
        object

        Raises
        ------
        RuntimeError
            If the gradient would be wrong. That is the case if:

            - `forward` has not run, or ran under `no_backward`;
            - weights have been loaded or unfrozen since `forward`;
            - a child has run again or been replaced since `forward`;
            - this is the second `backward` after two calls of `forward`.
        """
        if self._saved is None or self._children_ran_at or self._went_backward:
            self._check_last_forward()
        self._went_backward = True
        self._backward_of = self.ran_at
        self._backward_at = tick()
        return self._saved

    def _check_last_forward(self) -> None:
        """Raise if the last forward is stale, and zero the gradients of the children that did not run in it."""
        name = type(self).__name__
        if self._saved is None and not self.ran_at:
            raise RuntimeError(f"{name}.backward was called before forward; it needs forward just before it")
        if self._saved is None:
            raise RuntimeError(f"{name}.backward needs forward just before it, outside no_backward(), on these weights")
        if self._went_backward and self._lost_a_forward:
            raise RuntimeError(
                f"this {name} ran forward twice and then backward twice, but a layer remembers only one forward. "
                "Give each use its own Reuse, or run a forward that needs no backward under no_backward()"
            )
        idle = _watched(self)
        for child, time in self._children_ran_at:
            if child.ran_at != time or idle.pop(id(child), None) is None:
                raise RuntimeError(
                    f"{name}.backward needs forward just before it, but its {type(child).__name__} has since run "
                    "again or been changed. A layer remembers only one forward; give each use its own Reuse"
                )
        sat_out = [x for x in tree.layers_in(*idle.values()) if isinstance(x, Layer) and x.ran_at < x._backward_at]
        clear_gradients_before(self.ran_at, sat_out)

    def _weights(self) -> list[Array]:
        """Return the layer's own params, all in the float type of the first."""
        weights = self._own_params.copy()
        dtype = weights[0].dtype
        for weight in weights:
            if type(weight) is not np.ndarray or weight.dtype is not dtype or not dtype.isnative:
                return [self._converted(i) for i in range(len(weights))]
        return weights

    def _converted(self, position: int) -> Array:
        weight = self._own_params[position]
        if self._reads_compressed and isinstance(weight, CompressedWeight):
            return weight
        name = self._weight_names[position] if self._weight_names else f"params[{position}]"
        return checks.floats(name, weight, like=self._own_params[0])

    def _gradients(self, count: int) -> list[Any]:
        """Return the `count` arrays for the layer's own gradients, with None for a frozen or absent weight."""
        self._backward_at = tick()
        targets: list[Any] = [None] * count
        for i, grad in enumerate(self._own_grads[:count]):
            if type(grad) is type(self._own_params[i]):
                targets[i] = grad
            elif not is_frozen(grad):
                checks.same_device(f"grads[{i}]", grad, self._own_params[i])
                targets[i] = grad
        return targets

    # The next methods only walk the tree, so `Layer.freeze(model)` also works on a model in the book's style.

    def named_params(self) -> dict[str, Array]:
        """Return the weights by name, in the order of `params`.

        Returns
        -------
        dict of str to array
            Each name is a path of attributes, such as ``"stack.blocks.0.attention.qkv.W"``. The arrays are not copies.
        """
        return {weight.name: weight.param for weight in weights_of(self)}

    def named_grads(self) -> dict[str, Array]:
        """Return the gradients, in a dict with the same keys as `Layer.named_params`."""
        return dict(zip(Layer.named_params(self), self.grads, strict=True))

    def named_layers(self) -> dict[str, Any]:
        """Return every layer inside this one, at any depth, by name.

        Returns
        -------
        dict of str to Layer
            Each name is a path of attributes, such as ``"stack.blocks.0.attention"``. A layer comes before its
            children, and is listed once even if it is used in several places.
        """
        return {name: layer for name, layer in tree.walk(self).items() if name}

    def trainable(self) -> Trainable:
        """Return the weights that are not frozen and their gradients, ready for an optimizer.

        A tied weight is listed once, with the sum of its gradients. This call computes that sum, so make it after
        each `backward`, as in ``optimizer.update(*model.trainable())``.

        Returns
        -------
        params : list of arrays
        grads : list of arrays
            The two are the fields of a named tuple.
        """
        return Trainable(*without_frozen(*merge_ties(self.params, self.grads, clear_merged=True)))

    def freeze(self, pattern: str = "*") -> None:
        """Stop the weights whose names match a pattern from training.

        fastseq's optimizers leave a frozen weight alone, and the built-in layers skip computing its gradient. The
        weight stays in `params`. Its entry in `grads` reads as zeros, ignores writes and takes no memory. That entry is
        on the CPU even if the weight is on a GPU. A tied weight is frozen in all of its uses.

        Parameters
        ----------
        pattern : str, default "*"
            A name pattern, as described in `Layer`. The default matches every weight.

        Raises
        ------
        ValueError
            If the pattern matches no weight.

        Notes
        -----
        ``fastseq.Layer.freeze(model)`` also works on a model in the book's style, which does not inherit from `Layer`.

        Examples
        --------
        >>> layer = fastseq.Affine(np.ones((3, 2), np.float32), np.zeros(2, np.float32))
        >>> layer.freeze("W")
        >>> [param.shape for param in layer.trainable().params]
        [(2,)]
        """
        set_frozen(self, tree.matching(Layer.named_params(self), pattern, "weight"), True)

    def unfreeze(self, pattern: str = "*") -> None:
        """Let the weights whose names match a pattern train again.

        Weights in bfloat16 become float32, and quantised ones stay frozen. Run `forward` again before the next
        `backward`.

        Parameters
        ----------
        pattern : str, default "*"
            A name pattern, as described in `Layer`. The default matches every weight.

        Raises
        ------
        ValueError
            If the pattern matches no weight.
        """
        params = Layer.named_params(self)
        names = tree.matching(params, pattern, "weight")
        widen(self, [params[name] for name in names])
        set_frozen(self, names, False)

    def is_frozen(self) -> bool:
        """Return True if no weight in the layer or its children trains."""
        return all(is_frozen(weight.grad) for weight in weights_of(self))

    def set_training(self, flag: bool) -> None:
        """Switch between training and evaluation, by setting `train_flg` in this layer and every layer inside it.

        Only layers that have a `train_flg` are affected. If a `forward` also takes a `train_flg` argument, dropout is
        applied only when both the attribute and the argument are true.

        Parameters
        ----------
        flag : bool
            True for training, and False for evaluation.
        """
        set_flags(layers_with_flag(self), checks.flag("flag", flag))

    def replace(self, pattern: str, make: Callable[[Any], AnyLayer]) -> None:
        """Replace each layer whose name matches a pattern with a new one.

        To replace a single layer, you can also assign to its attribute.

        Parameters
        ----------
        pattern : str
            A name pattern, as described in `Layer`. If one match is inside another, only the outer one is replaced.
        make : callable
            Takes an old layer and returns its replacement, which may wrap the old one. If any call fails, no layer
            is replaced.

        Raises
        ------
        ValueError
            If the pattern matches no layer.

        Examples
        --------
        >>> model = fastseq.Sequential(fastseq.ReLU(), fastseq.Tanh())
        >>> model.replace("layers.0", lambda old: fastseq.SiLU())
        >>> [type(layer).__name__ for layer in model.layers]
        ['SiLU', 'Tanh']
        """
        if not callable(make):
            raise TypeError(f"make must be a function from the old layer to the new one, not {type(make).__name__}")
        swaps = []
        for name, old in tree.matching_layers(self, pattern).items():
            new = make(old)
            checks.layer(f"what make gave for {name}", new)
            swaps.append((old, new))
        swap_layers(self, swaps)

    def __getstate__(self) -> dict[str, object]:
        """Return the state for a copy, which has the weights and their ties, but not what `forward` saved."""
        return vars(self) | {name: getattr(self, name) for name in OWN_WEIGHTS} | {"_ties": find_tied_paths(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start()
        vars(self).update(state)
        for name in OWN_WEIGHTS:
            setattr(self, name, vars(self).pop(name))
        if ties := vars(self).pop("_ties"):
            restore_ties(self, ties)

    def __repr__(self) -> str:
        from fastseq.layers.printing import as_tree

        return as_tree(self)


def _new_gradient(weight: Array) -> Array:
    """Return zeros, which take no memory until they are written. So `grads` costs nothing during inference."""
    if isinstance(weight, CompressedWeight):
        return frozen_gradient(weight.shape, weight.dtype)
    xp = array_module(weight)
    if weight.flags.c_contiguous:
        return xp.zeros(weight.shape, weight.dtype.type)
    return xp.zeros_like(xp.asarray(weight), weight.dtype.type)


def _watched(layer: object, found: dict[int, Any] | None = None) -> dict[int, Any]:
    """Return a layer's children by id. A child that saved nothing cannot check its own, so those are included too."""
    found = {} if found is None else found
    for child in () if getattr(layer, "shares_children", False) else tree.children(layer).values():
        if id(child) not in found:
            found[id(child)] = child
            if getattr(child, "_saved", None) is None:
                _watched(child, found)
    return found


def _frozen(grad: Array) -> Array:
    """Return a frozen gradient that remembers `grad`, which a parent's hand-made list may still refer to."""
    frozen: Any = frozen_gradient(grad.shape, grad.dtype)
    frozen.original = weakref.ref(grad) if isinstance(grad, np.ndarray) else lambda: None
    return frozen


def _thawed(frozen: Any, param: Array) -> Array:
    original = frozen.original() if hasattr(frozen, "original") else None
    fits = isinstance(param, np.ndarray) and original is not None and original.dtype == param.dtype
    frozen.thawed = original if fits else _new_gradient(param)
    return frozen.thawed


def set_frozen(root: object, names: Iterable[str], frozen: bool) -> None:
    """Freeze or unfreeze the weights with these names, and all that are tied to them."""
    weights = weights_of(root)
    ties = find_ties([weight.param for weight in weights])
    names = set(names)
    chosen = {tie.first for weight, tie in zip(weights, ties, strict=True) if weight.name in names}
    new_by_id = {}
    for weight, tie in zip(weights, ties, strict=True):
        if tie.first in chosen and is_frozen(weight.grad) != frozen:
            if frozen and getattr(weight.owner, "_backward_at", None) != 0:
                weight.grad.fill(0)  # a list outside this layer may still hold it
            elif not frozen:
                discard_forward(weight.owner)  # it may have skipped work that the new gradient needs
            new_by_id[id(weight.grad)] = _frozen(weight.grad) if frozen else _thawed(weight.grad, weight.param)
    layers = tree.layers_in(root)
    for layer in layers:
        tree.attributes(layer).pop("_frozen_grads", None)
    tree.swap(root, new_by_id)
    for layer in layers:
        _, grads, own_names = own_lists(layer)
        if own_names is None and (positions := frozen_positions(grads)):
            tree.attributes(layer)["_frozen_grads"] = positions


def discard_forward(*layers: object) -> None:
    """Forget the layers' last forward, after a change that invalidates it. A backward then raises."""
    for layer in layers:
        if isinstance(layer, Layer) and layer.ran_at:
            Layer.save_for_backward(layer, None)
        elif hasattr(layer, "ran_at") and not isinstance(layer, Layer):
            layer.ran_at = tick()


def swap_layers(root: object, swaps: Sequence[tuple[AnyLayer, AnyLayer]]) -> None:
    """Put each new layer in every place that refers to the old one."""
    if any(own_lists(layer)[2] is None for layer in tree.layers_in(root)):
        for old, new in swaps:
            relist(root, old, new)
    tree.swap(root, {id(old): new for old, new in swaps})


def needs_backward(*layers: AnyLayer | None) -> bool:
    """Return whether the backward pass has to reach any of the given layers.

    Use it in your own `backward` to stop early when all the layers that remain are frozen.

    Parameters
    ----------
    *layers : Layer or None
        None is ignored.

    Returns
    -------
    bool
        True if any of them, or any layer inside them, has a weight that trains or is being recorded by `capture`.
    """
    for layer in tree.layers_in(*layers):
        if "backward" in tree.attributes(layer) or not all(map(is_frozen, own_lists(layer)[1])):
            return True
    return False


def backward_through(dout: Any, *layers: AnyLayer | None) -> Any:
    """Pass a gradient through the `backward` of several layers.

    Parameters
    ----------
    dout : array or None
        The gradient that the first of `layers` gets.
    *layers : Layer or None
        The layers in the order of the backward pass, so the last one of the forward pass comes first. None is skipped.

    Returns
    -------
    array or None
        What the last `backward` returned. If one returns None, the remaining layers are skipped and the result is None.

    Examples
    --------
    >>> first, second = fastseq.Scale(2), fastseq.Scale(3)
    >>> y = second.forward(first.forward(np.ones(2)))
    >>> fastseq.backward_through(np.ones(2), second, first)
    array([6., 6.])
    """
    for layer in layers:
        if layer is not None and dout is not None:
            dout = layer.backward(dout)
    return dout
