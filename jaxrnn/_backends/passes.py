"""The base class of our own back ends, which runs a stack of layers one pass at a time.

A pass is one direction of one layer, over all steps. By default it binds the sweep primitive
(`_ops/sweep`), which each back end lowers in its own way. A pass learns of lengths, masks and
resets through its flags (`_core/flags.py`).
"""

import functools
import operator
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._core import flags
from jaxrnn._core.arrays import Arrays, add, cast, widened_type
from jaxrnn._core.backend import Backend, Choice
from jaxrnn._core.cell import Cell, split
from jaxrnn._core.stack import Results, Stack, State
from jaxrnn._core.weights import Weights, variants
from jaxrnn._ops.step.primitive import StepCall
from jaxrnn._ops.sweep.primitive import MATRICES, Sweep


class LayerPass(NamedTuple):
    """The weights and inputs of one direction of one layer."""

    weights: Weights
    x: jax.Array
    state: State
    flags: jax.Array | None
    dropout_scale: jax.Array | None  # on `h` as it enters `w_hh`, for recurrent dropout


def takes_sweeps(stack: Stack) -> bool:
    """Returns whether every back end runs this stack with the sweep primitive.

    It is False for cell variants, recurrent dropout and single steps, which some back ends run as a
    scan of the cell's formula.
    """
    is_standard = not variants(stack.cell, stack.layers) and stack.dropout_scale is None
    return is_standard and stack.x.shape[0] != 1


class SweepBackend(Backend):
    """A back end that runs networks with the sweep primitive, and cells with the step primitive."""

    operations: ClassVar[tuple[str, ...]] = ("network", "cell")

    def run_network(self, choice: Choice, stack: Stack) -> Results:
        """Runs the layers in turn, each direction as one pass, in float32 or wider."""
        layers, y, state = cast((stack.layers, stack.x, stack.state), widened_type(stack.dtype))
        real = flags.real_steps(stack)
        reverses = (False, True) if len(layers[0]) == 2 else (stack.reverse,)
        encoded = [flags.encode(real, stack.resets, reverse) for reverse in reverses]

        def zero_unless(steps: jax.Array | None, array: jax.Array) -> jax.Array:
            return array if steps is None else jnp.where(steps[..., None], array, 0)

        def joined(sequences: list[jax.Array], steps: jax.Array | None) -> jax.Array:
            """Joins the directions' outputs, with zeros wherever `steps` is False.

            It works in the user's order of axes, so that XLA cancels every transposition.
            """
            swap = functools.partial(jax.tree.map, lambda a: a.swapaxes(0, int(stack.batch_major)))
            return swap(zero_unless(swap(steps), jnp.concatenate(swap(sequences), axis=-1)))

        finals: list[State] = []
        outputs = [y]
        # NaN in the padding would reach the gradient of w_ih, so it is zeroed first. The sweep
        # primitive does that itself, and only when it is differentiated.
        for layer in layers:
            y = joined(outputs, None if takes_sweeps(stack) else real)
            passes = []
            for n, weights in enumerate(layer):
                of_this_pass = operator.itemgetter(len(finals) + n)
                first, scale = jax.tree.map(of_this_pass, (state, stack.dropout_scale))
                x = y if weights.w_ih is not None else split(y, len(layer))[n]
                passes.append(LayerPass(weights, x, first, encoded[n], scale))
            if len(passes) == 2 and stack.dropout_scale is None:
                results = self.run_both_directions(choice, stack, *passes)
            else:
                results = [
                    self.run_pass(choice, stack, reverse, one_pass)
                    for reverse, one_pass in zip(reverses, passes, strict=True)
                ]
            outputs = [h for h, _ in results]
            finals += [final for _, final in results]
        # At a skipped step the carried `h` is the last output, or the given `h` before the first.
        if stack.repeat_on_skip == "after_first" and real is not None:
            begun = (lax.cummax(real.astype(jnp.int8), reverse=back) > 0 for back in reverses)
            y = joined([joined([h], steps) for h, steps in zip(outputs, begun, strict=True)], None)
        else:
            y = joined(outputs, None if stack.repeat_on_skip else real)
        return y, tuple(jnp.stack(parts) for parts in zip(*finals, strict=True))

    def run_both_directions(
        self, choice: Choice, stack: Stack, onward: LayerPass, backward: LayerPass
    ) -> list[Results]:
        """Returns the results of a bidirectional layer's forward pass and of its backward pass."""
        return [
            self.run_pass(choice, stack, False, onward),
            self.run_pass(choice, stack, True, backward),
        ]

    def run_pass(self, choice: Choice, stack: Stack, reverse: bool, given: LayerPass) -> Results:
        """Returns the carried `h` of every step, and the final state, for one pass.

        With `stack.all_states` the state is that after every step.
        """
        cell, weights = stack.cell, given.weights
        biases = (cell.sums[0], weights.b_ih), (cell.sums[-1], weights.b_hh)
        primals = add(*({f"b_{name}": bias} for name, bias in biases if bias is not None))
        primals |= {"w_ih": weights.w_ih, "w_hh": weights.w_hh, "x": given.x}
        primals |= {f"{name}0": part for name, part in zip(cell.states, given.state, strict=True)}
        if weights.w_ih is None:  # The sweep takes its shapes from x, so one zero stands in.
            primals |= {
                "z": given.x,
                "x": jnp.zeros_like(given.x[..., :1]),
                "w_ih": jnp.zeros_like(weights.w_hh[..., :1, :]),
            }
        if given.flags is not None:
            primals["flags"] = given.flags
        finals = [name if stack.all_states else f"{name}_last" for name in cell.states]
        may_skip = stack.mask is not None or stack.lengths is not None
        sweep = Sweep(
            kind="forward",
            cell=cell,
            choice=choice,
            reverse=reverse,
            precision=stack.precision,
            factor_type=self.factor_type,
            has_padding=takes_sweeps(stack) and may_skip,
            batch_major=int(stack.batch_major and stack.dropout_scale is None),
            narrow=_narrow_matrices(stack),
        )
        results = sweep.bind(primals, {}, ["h", *finals])
        return results["h"], tuple(results[name] for name in finals)

    def run_cell(self, choice: Choice, cell: Cell, inputs: Arrays) -> Arrays:
        return StepCall(kind="forward", cell=cell, choice=choice).bind(inputs, {}, cell.states)


def _narrow_matrices(stack: Stack) -> tuple[str, ...]:
    """Returns the names of the matrices that every pass has only widened from bfloat16.

    A kernel can then read the bfloat16 originals, and lose nothing.
    """
    if stack.dropout_scale is not None or widened_type(stack.dtype) != jnp.float32:
        return ()

    def is_narrow(name: str) -> bool:
        matrices = jax.tree.leaves([getattr(w, name) for layer in stack.layers for w in layer])
        return all(matrix.dtype == jnp.bfloat16 for matrix in matrices)

    return tuple(filter(is_narrow, MATRICES))
