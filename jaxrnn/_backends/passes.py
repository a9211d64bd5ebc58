"""What our own back ends share: a stack as passes over time, each of them a sweep."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxrnn._core import flags
from jaxrnn._core.arrays import Arrays, add, cast, widened_type
from jaxrnn._core.backend import Backend, Case, Choice
from jaxrnn._core.cell import Cell
from jaxrnn._core.stack import Results, Stack, State
from jaxrnn._core.weights import Weights
from jaxrnn._ops.step.primitive import Step
from jaxrnn._ops.sweep.primitive import Sweep


class Pass(NamedTuple):
    """One direction of one layer. Its results are the carried `h` of each step, and the state."""

    weights: Weights
    x: jax.Array
    state: State
    flags: jax.Array | None


class SweepBackend(Backend):
    operations: ClassVar[tuple[str, ...]] = ("network", "cell")

    def unsupported(self, case: Case) -> str | None:
        if case.variants:
            return f"the kernels do not have this network's {', '.join(case.variants)}"
        return None

    def run_network(self, choice: Choice, stack: Stack) -> Results:
        layers, y, state = cast((stack.layers, stack.x, stack.state), widened_type(stack.dtype))
        real = flags.real_steps(stack)
        reverses = (False, True) if len(layers[0]) == 2 else (stack.reverse,)
        encoded = [flags.encode(real, stack.resets, reverse) for reverse in reverses]

        def zero_skipped(array: jax.Array) -> jax.Array:
            return array if real is None else jnp.where(real[..., None], array, 0)

        y = zero_skipped(y)  # or NaN padding would reach the gradient of w_ih
        finals: list[State] = []
        for layer in layers:
            passes = [
                Pass(weights, y, tuple(part[len(finals) + n] for part in state), encoded[n])
                for n, weights in enumerate(layer)
            ]
            if len(passes) == 2:
                results = self.run_both_directions(choice, stack, *passes)
            else:
                results = [self.run_pass(choice, stack, stack.reverse, *passes)]
            y = zero_skipped(jnp.concatenate([h for h, _ in results], axis=-1))
            finals += [final for _, final in results]
        return y, tuple(jnp.stack(parts) for parts in zip(*finals, strict=True))

    def run_both_directions(
        self, choice: Choice, stack: Stack, onward: Pass, backward: Pass
    ) -> list[Results]:
        return [
            self.run_pass(choice, stack, False, onward),
            self.run_pass(choice, stack, True, backward),
        ]

    def run_pass(self, choice: Choice, stack: Stack, reverse: bool, given: Pass) -> Results:
        cell, weights = stack.cell, given.weights
        biases = (cell.sums[0], weights.b_ih), (cell.sums[-1], weights.b_hh)
        primals = add(*({f"b_{name}": bias} for name, bias in biases if bias is not None))
        primals |= {"w_ih": weights.w_ih, "w_hh": weights.w_hh, "x": given.x}
        primals |= {f"{name}0": part for name, part in zip(cell.states, given.state, strict=True)}
        if given.flags is not None:
            primals["flags"] = given.flags
        finals = [f"{name}_last" for name in cell.states]
        sweep = Sweep(
            kind="forward", cell=cell, choice=choice, reverse=reverse, precision=stack.precision
        )
        results = sweep.bind(primals, {}, ["h", *finals])
        return results["h"], tuple(results[name] for name in finals)

    def run_cell(self, choice: Choice, cell: Cell, inputs: Arrays) -> Arrays:
        return Step(kind="forward", cell=cell, choice=choice).bind(inputs, {}, cell.states)
