"""Replaces a recognised recurrence by the call of an `LSTM`, a `GRU` or a `SimpleRNN`.

The loop is split into what comes before the cell, the cell itself (the core), and what comes after.
The network then supplies the values of the core that the later part reads.

Arrays here are `[T, *rows, width]`. The booleans that mark resets or skips are `[T, *rows, 1]`.
"""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._core.arrays import widened_type
from jaxrnn._core.mesh import as_type, explicit_mesh, run_on_auto_axes
from jaxrnn._core.weights import Weights
from jaxrnn._fuse.recognition.polynomial import Mismatch, Product, leaves
from jaxrnn._fuse.recognition.recurrence import Recurrence
from jaxrnn._fuse.recognition.views import UNITS, View
from jaxrnn._fuse.recognition.weights import WeightBuilder
from jaxrnn._ops.loop import fission, graph, normalising
from jaxrnn._ops.loop.body import Loop, Part, delayed, last_step
from jaxrnn._ops.loop.graph import Value

# Each array has time first. That axis has size 1 for a value that is the same at all steps.
Sequences: TypeAlias = Mapping[Value, jax.Array]


@dataclasses.dataclass(frozen=True)
class NetworkCall:
    """Runs the core of a loop as a network, once `recurrence.read` has found it to be a cell."""

    loop: Loop
    recurrence: Recurrence
    platform: str

    def split(self) -> fission.Split:
        """Splits the loop around the cell. Raises `Mismatch` if a network cannot serve the rest."""
        loop, unshared = self.loop, normalising.unshared(self.loop)
        for op in graph.ancestors(loop.ops, [v for v in self._needs if v not in loop.varying]):
            if op.outputs[0] in unshared:
                raise Mismatch(f"its weights' gradient must pass through {op} at every step")
        inputs = [value for value in self._needs if value in loop.varying]
        split = fission.split(Part(loop), (), self._supplies, inputs)
        if any(op in self.recurrence.products for op in split.after.loop.ops):
            raise Mismatch("it also uses its gates, which a network does not give")
        return split

    @functools.cached_property
    def _needs(self) -> list[Value]:
        """The values that the network reads, apart from its first states."""
        formula, state_dependent = self.recurrence.formula, self.recurrence.step.state_dependent
        views = [flag for case in self.recurrence.cases for flag in case.flags]
        for atom in (atom for gate in formula.from_h + formula.from_x for atom in gate.linear()):
            views += atom[:2] if isinstance(atom, Product) else filter(None, leaves(atom))
        values = dict.fromkeys(view.value for view in views)
        return [value for value in values if value not in state_dependent]

    @functools.cached_property
    def _supplies(self) -> dict[Value, tuple[View, str, int]]:
        """The values that the network can supply, each with its view, moment and part of the state.

        The moment is "old" before the step, "new" straight after the cell, and "next" after any
        mask or reset. The part is 0 for h and 1 for c.
        """
        own = self.recurrence
        moments = {"old": own.formula.states, "next": own.next_states, "new": own.new_states}
        return {
            view.value: (view, moment, part)
            for moment, views in moments.items()
            for part, view in enumerate(views)
        }

    def __call__(self, core: Part, operands: list[Any]) -> list[jax.Array]:
        """Returns the final states and the outputs of the core, from its operands."""
        loop = core.loop
        given = dict(zip(loop.arguments, operands, strict=True))
        fixed = [value for value in self._needs if value not in loop.inputs] + list(loop.states)
        once = zip(fixed, graph.evaluate(self.loop.ops, given, fixed), strict=True)
        arrays = {value: jnp.asarray(array, value.dtype)[None] for value, array in once}
        arrays |= {value: given[value] for value in self._needs if value in loop.inputs}

        def run(*operands: jax.Array) -> list[jax.Array]:
            return self._run(dict(zip(arrays, operands, strict=True)), loop)

        if (mesh := explicit_mesh(map(jax.typeof, arrays.values()))) is not None:
            specs = [aval.sharding.spec for aval in loop.result_types]
            results = run_on_auto_axes(mesh, specs, run, *arrays.values())
        else:
            results = run(*arrays.values())
        return list(map(as_type, results, loop.result_types))

    def _run(self, arrays: Sequences, core: Loop) -> list[jax.Array]:
        """Builds the network and its arguments, calls it, and returns the core's results."""
        own, reverse, states = self.recurrence, self.loop.reverse, self.recurrence.formula.states
        rows, supplies = sorted(states[0].rows), [self._supplies[v] for v in core.outputs]
        labels: list[int | str] = [*rows, UNITS]
        builder = WeightBuilder(own, arrays, rows, is_faster_in_16_bits=self.platform != "cpu")
        first = [view.read(arrays[view.value], labels) for view in states]
        if any(part.dtype != builder.dtype for part in first):
            first = [part.astype(widened_type(builder.dtype)) for part in first]
        weights, x = builder.weights_and_input()
        steps = (self.loop.length, *first[0].shape[1:-1])  # [T, *rows]
        x = jnp.broadcast_to(x, (*steps, x.shape[-1]))

        def holds(flag: View, setting: bool) -> jax.Array:
            """Returns the steps and rows at which the flag has this setting."""
            array = jnp.broadcast_to(flag.read(arrays[flag.value], labels), (*steps, 1))
            return array if setting else ~array

        def where(effect: str) -> jax.Array | None:
            """Returns the steps and rows that have this effect, or None if none can have."""
            settings = [case.flags for case in own.cases if getattr(case, effect)]
            found = [
                functools.reduce(operator.and_, (holds(*pair) for pair in setting.items()))
                for setting in settings
            ]
            return functools.reduce(operator.or_, found) if found else None

        resets, skips, clears = where("resets"), where("skips"), where("clears")
        # A network resets only before a step, so zeroing after one becomes a reset of the next.
        zeroed = clears if clears is None or skips is None else _zeroed_steps(clears, skips)
        if zeroed is not None:
            later = delayed(jnp.zeros_like(zeroed[:1]), zeroed, reverse)
            resets = later if resets is None else resets | later
        seeds = first
        if reverse and resets is not None:  # Backwards, a network resets after a flagged step.
            seeds = [_zero_where(last_step(resets, False), part) for part in first]
            resets = delayed(jnp.zeros_like(resets[:1]), resets, False)

        # `y` serves for h, except at skipped steps. Anything else takes the states of all steps.
        needs_c = any(part == 1 for _, _, part in supplies)
        needs_carried = any(moment != "new" for _, moment, _ in supplies)
        all_states = needs_c or (skips is not None and needs_carried)
        call = functools.partial(self._call, weights, all_states or own.shows_nan)
        for _ in rows[1:]:  # a network has one axis of rows
            call = jax.vmap(call, 1, 1)
        new, last = call(x, seeds, resets, skips)
        carried = [_zero_where(zeroed, part) for part in new]
        if zeroed is not None:
            last = [_zero_where(last_step(zeroed, reverse), part) for part in last]
        # Where the user's step masks by multiplying, a NaN survives. A network selects and drops
        # it, so it is put back.
        if own.passes_nan:
            found = delayed(_has_nan(*first), _has_nan(new[0]), reverse)
            if skips is not None:
                found |= _has_nan(x)
            is_nan = lax.cummax(found.astype(jnp.int8), reverse=reverse) > 0
            new, carried = _with_nan(is_nan, new), _with_nan(is_nan, carried)
            last = _with_nan(last_step(is_nan, reverse), last)
        elif own.shows_nan and skips is not None:
            new = _with_nan(skips & _has_nan(x, *new), new)
        finals = {v.value: v.write(part, labels)[0] for v, part in zip(states, last, strict=True)}
        results = [finals[state] for state in core.states]
        for view, moment, part in supplies:
            array = new[part] if moment == "new" else carried[part]
            array = delayed(first[part], array, reverse) if moment == "old" else array
            results.append(view.write(array, labels))
        return results

    def _call(self, weights: Weights, all_states: bool, *data: Any) -> tuple[list[Any], list[Any]]:
        """Returns the states after each step (only h, without `all_states`), and after the last."""
        x, first, resets, skips = data
        formula, reverse = self.recurrence.formula, self.loop.reverse
        network = formula.network(((weights,),), reverse=reverse, activation=formula.activation)
        y, state = network(
            x,
            first if len(first) == 2 else first[0],
            mask=None if skips is None else ~skips.squeeze(-1),
            resets=None if resets is None else resets.squeeze(-1),
            time_major=True,
            all_states=all_states,
            precision=self.recurrence.precision,
        )
        parts = jax.tree.leaves(state)
        if not all_states:
            return [y.astype(first[0].dtype)], parts
        every = [part.squeeze(0) for part in parts]
        return every, [last_step(part, reverse) for part in every]


def _zero_where(flags: jax.Array | None, array: jax.Array) -> jax.Array:
    return array if flags is None else jnp.where(flags, 0, array)


def _zeroed_steps(clears: jax.Array, skips: jax.Array) -> jax.Array:
    """Returns where the state is zero: at each clearing step, and the skipped steps after it."""
    steps = lax.broadcasted_iota(jnp.uint32, clears.shape, 0)
    # The step number orders the codes, and the low bit carries the flag along.
    return lax.cummax(_zero_where(skips, 2 * steps + clears.astype(jnp.uint32))) % 2 == 1


def _has_nan(*arrays: jax.Array) -> jax.Array:
    """Returns for each step and row whether any of the arrays has a NaN there."""
    return functools.reduce(operator.or_, (jnp.isnan(a).any(-1, keepdims=True) for a in arrays))


def _with_nan(flags: jax.Array, parts: list[jax.Array]) -> list[jax.Array]:
    """Returns the parts with NaN in the flagged rows."""
    return [jnp.where(flags, jnp.nan, 1).astype(part.dtype) * part for part in parts]
