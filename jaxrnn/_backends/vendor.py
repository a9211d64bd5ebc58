"""The base class of the back ends for cuDNN and MIOpen, the vendors' libraries.

It turns a stack of layers into calls that such a library gets right: one for each device, reading
forwards, over a bounded number of steps, and with no empty row. All of that is plain JAX around the
vendor primitive (`_ops/vendor`).
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrnn._backends.layout import WeightLayout
from jaxrnn._core import native
from jaxrnn._core.arrays import cast, concrete, reverse_real_steps, widened_type
from jaxrnn._core.backend import Backend, Case, Choice
from jaxrnn._core.cell import Cell
from jaxrnn._core.devices import local_devices
from jaxrnn._core.stack import Results, Stack, State
from jaxrnn._core.weights import Sizes
from jaxrnn._ops.vendor.call import VendorCall
from jaxrnn._ops.vendor.primitive import bind

# The lengths are None if every row is full, a NumPy array if they are known while tracing, and
# otherwise a traced array.
Lengths = Any


@dataclasses.dataclass(frozen=True)
class Vendor(Backend):
    """A back end that gives whole stacks of layers to a GPU maker's library."""

    operations: ClassVar[tuple[str, ...]] = ("network",)
    needs_trial = is_vendor = True
    title: ClassVar[str]  # for messages
    layout: ClassVar[WeightLayout]
    # For each cell that the library has, how many values training saves for each unit and step.
    saved: ClassVar[dict[str, int]]

    known_lengths: tuple[int, ...] | None = (
        None  # the lengths, if they are constants of the program
    )

    @abc.abstractmethod
    def max_steps(self, cell: Cell, sizes: Sizes, batch: int) -> int:
        """Returns the most steps that one call can take, or 0 if it cannot take even one."""

    @abc.abstractmethod
    def reserve_bytes(self, cell: Cell, sizes: Sizes, x: Any) -> int:
        """Returns a bound on the size of the reserve, in which training saves its residuals.

        It follows from shapes alone, so that lowering needs no GPU. If a release of the library
        asks for more, the backward handler runs the forward call again.
        """

    def attributes(self, call: VendorCall, dtype: np.dtype, training: bool) -> dict[str, Any]:
        """Returns the custom calls' attributes that are this vendor's own."""
        return {}

    def compute_type(self, stack: Stack) -> np.dtype:
        """Returns the type in which the library computes: float32 for a 16-bit network.

        In 16 bits the library would round the state at every step.
        """
        return widened_type(stack.dtype)

    def lacking(self, cell: Cell, variants: Sequence[str], sizes: Sizes) -> list[str]:
        """Returns the names of the network's features that the library does not have."""
        return [*variants] if cell.name in self.saved else [f"{cell.name} cell"]

    def unavailable(self) -> str | None:
        if not local_devices(self.platform):
            return None
        return native.missing or getattr(native.module, f"{self.name}_unavailable")() or None

    def versions(self) -> str:
        return getattr(native.module, f"{self.name}_versions")()

    def unsupported(self, case: Case) -> str | None:
        if case.is_symbolic:
            return f"{self.title} needs concrete shapes, not symbolic ones"
        if case.operation != "network":
            return None
        if others := [name for name in case.flags if name != "lengths"]:
            return f"{self.title} takes lengths, but no {' or '.join(others)}"
        if case.extras:
            return f"{self.title} has no {' or '.join(case.extras)}"
        if lacking := self.lacking(case.cell, case.variants, case.sizes):
            return f"{self.title} does not have this network's {', '.join(lacking)}"
        if self.max_steps(case.cell, case.sizes, max(case.batch, 1)) == 0:
            return f"even one step would need a buffer of 2**31 elements, too many for {self.title}"
        return None

    def configured(self, case: Case) -> Self:
        """Returns this back end with the call's lengths, if they are constants of a traced program.

        The library wants them on the host, and constants get there without a stream sync. An eager
        call keeps them as an operand, or each new value would compile again.
        """
        values = None if case.lengths is None else concrete(case.lengths)
        # Only tracing stages an operation with no operands; an eager `grad` or `vmap` does not.
        if values is None or not isinstance(lax.iota(np.int32, 1), jax.core.Tracer):
            return self
        return dataclasses.replace(self, known_lengths=tuple(values.ravel().tolist()))

    def run_network(self, choice: Choice, stack: Stack) -> Results:
        """Runs the stack, under `shard_map` on a mesh, where XLA would gather the batch."""
        mesh = jax.sharding.get_abstract_mesh()
        mesh = jax.typeof(stack.x).sharding.mesh if mesh.empty else mesh
        if not (axes := _batch_axes(stack, mesh)):
            return self._on_one_device(choice, self.known_lengths, stack)
        rows = jax.P(None, axes)
        specs = dataclasses.replace(
            jax.tree.map(lambda _: jax.P(), stack),
            x=rows,
            state=(rows,) * len(stack.state),
            lengths=None if stack.lengths is None else jax.P(axes),
        )
        # All shards run one program, so it cannot hold any shard's lengths as constants.
        run = functools.partial(self._on_one_device, choice, None)
        return jax.shard_map(
            run, mesh=mesh, axis_names=set(axes), in_specs=(specs,), out_specs=rows
        )(stack)

    def _on_one_device(
        self, choice: Choice, known: tuple[int, ...] | None, stack: Stack
    ) -> Results:
        """Runs the stack on one device's rows.

        `known` holds their lengths, if those are constants.
        """
        lengths: Lengths = stack.lengths
        if known is not None:
            lengths = _unless_full(np.array(known, np.int32), len(stack.x))
        x, state = cast((stack.x, stack.state), self.compute_type(stack))
        stack = dataclasses.replace(stack, x=x, state=state)
        steps, batch, _ = x.shape
        is_bidirectional = len(stack.layers[0]) == 2
        if not is_bidirectional or steps <= self.max_steps(stack.cell, stack.sizes, batch):
            return self._in_reading_order(choice, stack, lengths)

        # The two directions take the chunks of a long sequence in opposite orders.
        finals: list[State] = []
        for layer in stack.layers:
            outputs = []
            for weights, reverse in zip(layer, (False, True), strict=True):
                first = tuple(part[len(finals)][None] for part in state)
                one_pass = dataclasses.replace(
                    stack, layers=((weights,),), x=x, state=first, reverse=reverse
                )
                y, final = self._in_reading_order(choice, one_pass, lengths)
                outputs.append(y)
                finals.append(final)
            x = jnp.concatenate(outputs, axis=-1)
        return x, tuple(jnp.concatenate(parts) for parts in zip(*finals, strict=True))

    def _in_reading_order(self, choice: Choice, stack: Stack, lengths: Lengths) -> Results:
        """Runs the stack in chunks of steps, and reverses each row first if it reads backwards.

        A library reads a single direction only forwards, and takes only so many steps in a call.
        """
        call = VendorCall(choice, stack.cell, stack.sizes, stack.precision)
        max_steps = call.max_steps(stack.x.shape[1])
        w = self.layout.pack(stack.layers, stack.cell.gates, stack.x.dtype)
        x = reverse_real_steps(stack.x, lengths) if stack.reverse else stack.x
        state, outputs = stack.state, []
        for start in range(0, len(x), max_steps):
            chunk = x[start : start + max_steps]
            within = None if lengths is None else (lengths - start).clip(0, len(chunk))
            y, state = _run_ragged(call, w, chunk, state, _unless_full(within, len(chunk)))
            outputs.append(y)
        y = jnp.concatenate(outputs)
        return reverse_real_steps(y, lengths) if stack.reverse else y, state


def _batch_axes(stack: Stack, mesh: Any) -> tuple[str, ...]:
    """Returns the mesh axes over which to split the batch.

    Automatic axes do not say how the batch is sharded, so it takes all of those that divide it.
    """
    axes = stack.batch_axes
    if axes is None:
        axes = ()
        for name in mesh.auto_axes:
            if stack.x.shape[1] % math.prod(mesh.shape[n] for n in (*axes, name)) == 0:
                axes += (name,)
    return tuple(name for name in axes if mesh.shape[name] > 1)


def _unless_full(lengths: Lengths, steps: int) -> Lengths:
    """Returns the lengths, or None if every row is known to have all the steps."""
    return None if isinstance(lengths, np.ndarray) and (lengths == steps).all() else lengths


def _run_ragged(
    call: VendorCall, w: jax.Array, x: jax.Array, state: State, lengths: Lengths
) -> Results:
    """Calls the library once, on rows that may differ in length.

    The libraries lose the state of an empty row. Such a row therefore takes one step on zeros, and
    then gets its own state back. The same selects make its gradients right, and keep NaN in the
    padding away from the library.
    """
    if lengths is None:
        y, *final = bind(w, x, *state, call=call, kind="infer")
        return y, tuple(final)
    real = jnp.arange(len(x), dtype=jnp.int32)[:, None, None] < lengths[None, :, None]
    started = real[:1]
    operands = [w, jnp.where(real, x, 0), *(jnp.where(started, part, 0) for part in state)]
    if isinstance(lengths, np.ndarray):
        call = dataclasses.replace(call, known_lengths=tuple(lengths.clip(1).tolist()))
    else:
        call = dataclasses.replace(call, traced_lengths=True)
        operands.append(lengths.clip(1))
    y, *final = bind(*operands, call=call, kind="infer")
    repaired = tuple(jnp.where(started, *pair) for pair in zip(final, state, strict=True))
    return jnp.where(real, y, 0), repaired
