"""Gradient checkpointing: a block keeps only its input, and runs its forward again when backward reaches it."""

from contextvars import ContextVar, copy_context
from typing import Any

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import is_array, to_cpu
from fastseq.layers.base import Layer, discard_forward
from fastseq.layers.declarations import declares, fused_arguments
from fastseq.layers.modes import layers_with_flag, no_backward, set_flags
from fastseq.layers.sequences import Sequences
from fastseq.layers.tree import AnyLayer, attributes, layers_in
from fastseq.layers.weight_lists import weights_of
from fastseq.optim.frozen import is_frozen

recomputing = ContextVar("recomputing", default=False)


class BlockState:
    """A snapshot of what a block's forward may change or depend on: its RNG states, flags and running statistics."""

    def __init__(self, block: AnyLayer, statistics: list[Array]) -> None:
        self.statistics = [(param, param.copy()) for param in statistics]
        held = [value for layer in layers_in(block) for value in attributes(layer).values()]
        self._generators = {rng: rng.bit_generator.state for rng in held if isinstance(rng, np.random.Generator)}
        self._legacy: dict[Any, Any] = {rng: rng.get_state() for rng in held if isinstance(rng, np.random.RandomState)}
        self._legacy[np.random] = np.random.get_state()
        self._flags = [(layer, layer.train_flg) for layer in layers_with_flag(block)]

    def restore(self) -> None:
        for param, values in self.statistics:
            param[...] = values
        for generator, state in self._generators.items():
            generator.bit_generator.state = state
        for legacy, legacy_state in self._legacy.items():
            legacy.set_state(legacy_state)
        for layer, flag in self._flags:
            set_flags([layer], flag)


def _possible_statistics(block: AnyLayer) -> list[Array]:
    """Return the frozen weights, which may be running statistics. A layer that declares fused arguments has none."""
    frozen = [weight for weight in weights_of(block) if is_frozen(weight.grad) and is_array(weight.param)]
    return [weight.param for weight in frozen if not declares(weight.owner, "fuses")]


class Recompute(Layer):
    """The wrapper that a stack with `recompute` puts around each block, for one forward and one backward."""

    tokenwise = True
    fuses = frozenset({"needed"})

    def __init__(self, block: AnyLayer, train_flg: bool) -> None:
        for layer in layers_in(block):
            if hasattr(layer, "reset_state") and getattr(layer, "stateful", getattr(layer, "mem_len", True)):
                raise ValueError(f"a block cannot be recomputed while its {type(layer).__name__} carries a state")
        self.block = block
        self.train_flg = train_flg

    def forward(
        self, x: Array, *, seq: Sequences | None = None, needs_dx: bool = True, needed: Sequences | None = None
    ) -> Array:
        options: dict[str, Any] = {"seq": seq, "needs_dx": needs_dx} | fused_arguments(self.block, needed=needed)
        state = BlockState(self.block, _possible_statistics(self.block))
        with no_backward():
            out = self.call(self.block, x, **options)
        # Only the copies of those that have changed are kept until backward.
        state.statistics = [(param, before) for param, before in state.statistics if (param != before).any()]
        # The context has the mode of this forward, and the collector of its auxiliary losses.
        self.save_for_backward((x, options, state, copy_context(), out[-1:].copy()))
        return out

    def backward(self, dout: Array) -> Array | None:
        x, options, state, context, last_token = self.saved_for_backward()
        state_now = BlockState(self.block, [param for param, _ in state.statistics])
        state.restore()
        try:
            context.run(recomputing.set, True)
            out = context.run(self.call, self.block, x, **options)
            if not np.allclose(to_cpu(out[-1:]), to_cpu(last_token), 1e-3, 1e-3, True):
                raise RuntimeError(f"a {type(self.block).__name__} gave another result when it was recomputed")
            return self.block.backward(dout)
        finally:
            state_now.restore()
            for layer in layers_in(self.block):
                if isinstance(layer, Layer):
                    discard_forward(layer)
                    layer._backward_of = self.ran_at  # the repeated forward is part of this pass, not a new one
            self.save_for_backward(None)
