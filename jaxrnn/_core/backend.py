"""The interface between the package and its implementations, which are called back ends.

A `Case` describes a call. Each `Backend` says whether it can serve that case, and runs it. A
`Choice` lists the back end that was picked and its fallbacks.

A GPU back end is picked by default only after a trial, which times it and compares its results with
the CPU's in a child process. Each of our own GPU kernels must also pass a check of its exact
launch. `_choice/` runs both. A vendor is a GPU maker's library: cuDNN or MIOpen.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal, Protocol, Self

import jax
import numpy as np

from jaxrnn._core.arrays import Arrays, Dimension
from jaxrnn._core.cell import Cell, TanhCell
from jaxrnn._core.errors import UnsupportedError
from jaxrnn._core.stack import Results, Stack
from jaxrnn._core.weights import Sizes


@dataclasses.dataclass(frozen=True)
class Case:
    """The facts about a call that decide which back ends can serve it, and how fast they are.

    The operation is a whole network, one step from `jaxrnn.cells`, one of `jaxrnn.activations`, or
    a scan that `fuse` has taken over.
    """

    operation: Literal["network", "cell", "activation", "loop"]
    dtype: np.dtype
    cell: Cell = TanhCell()  # an activation or a loop leaves this and `sizes` unread
    sizes: Sizes = Sizes(1, 1, 1, 1, 1)
    variants: tuple[str, ...] = ()  # the options and weights that the standard cell lacks
    precision: Any = None
    steps: Dimension = 1
    batch: Dimension = 1
    flags: tuple[str, ...] = ()  # which of "lengths", "mask" and "resets" the call has
    extras: tuple[str, ...] = ()  # what else the call asks for that no vendor library has
    # A vendor may keep the lengths as constants. They take no part in the comparison of cases.
    lengths: Any = dataclasses.field(default=None, compare=False)

    @property
    def is_symbolic(self) -> bool:
        """Whether any size is symbolic, as it may be under `jax.export`."""
        return any(map(jax.export.is_symbolic_dim, (self.steps, self.batch, *self.sizes)))


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """One implementation of the operations. Its fields hold its settings for one case.

    It is a static argument of `jit`, so equal back ends share a compilation.

    The `run_` methods are called while tracing, one for each of the `operations`, and may bind
    primitives. The `lower_` methods are the MLIR lowering rules of those primitives.
    """

    name: ClassVar[str]
    platform: ClassVar[str | None]  # as a lowering names it; None if it runs anywhere
    operations: ClassVar[tuple[str, ...]]
    # Whether `implementation=None` may take it only after it has won a trial.
    needs_trial: ClassVar[bool] = False
    # Whether it is a vendor's library, which gives only values and first-order gradients.
    is_vendor: ClassVar[bool] = False
    # Whether a second derivative saves the cotangents of the pre-activations, or recomputes them.
    keeps_adjoint_sums: ClassVar[bool] = False
    # Whether the members of a `vmap` that share their weights also share one matrix product.
    joins_groups: ClassVar[bool] = True

    @property
    def label(self) -> str:
        """The name under which a trial records it, which differs between its `candidates`."""
        return self.name

    @property
    def factor_type(self) -> Any:
        """The type to which a derivative's matrix products may round their factors, or None."""
        return None

    def unavailable(self) -> str | None:
        """Returns what this machine lacks for the back end, such as a library, or None.

        A machine without the device lacks nothing, since it can only lower programs, as for export.
        """
        return None

    def unsupported(self, case: Case) -> str | None:
        """Returns why the back end cannot serve the call, or None if it can."""
        return None

    def unsuited(self, case: Case) -> str | None:
        """Returns why `implementation=None` should avoid it for a supported call, or None."""
        return None

    def versions(self) -> str:
        """Returns the versions of its libraries. A trial's record holds only for those."""
        return ""

    def configured(self, case: Case) -> Self:
        """Returns this back end, set up for a case that it supports."""
        return self

    def candidates(self, case: Case, strict: bool = False) -> list[Self]:
        """Returns the configurations of this back end that a trial should compare.

        With `strict`, one that the GPU refuses raises an error and does not fall back on another.
        """
        return [self.configured(case)]

    @abc.abstractmethod
    def run_network(self, choice: "Choice", stack: Stack) -> Results:
        """Returns `y` and the final state of a stack of layers, both time-major."""

    def run_cell(self, choice: "Choice", cell: Cell, inputs: Arrays) -> Arrays:
        """Returns one step's new states, from its pre-activations and previous state.

        All the arrays have one type, and go by the names that `cell.py` explains.
        """
        raise NotImplementedError

    def run_activation(self, choice: "Choice", function: Any, *arrays: jax.Array) -> jax.Array:
        """Returns an activation of `x`, or its gradient if given `x, y, dy[, accumulate]`."""
        raise NotImplementedError

    def lower_sweep(self, sweep: Any, platform: str | None, context: Any, *operands: Any) -> Any:
        """Lowers the primitive for one layer and direction over all steps (`_ops/sweep`)."""
        raise NotImplementedError

    def lower_loop(
        self, loop: Any, choice: "Choice", platform: str | None, context: Any, *operands: Any
    ) -> Any:
        """Lowers the primitive for a scan that `fuse` has taken over (`_ops/loop`)."""
        raise NotImplementedError

    def lower_step(self, step: Any, platform: str | None, context: Any, *operands: Any) -> Any:
        """Lowers the primitive for a single step (`_ops/step`)."""
        raise NotImplementedError


class Unchecked(Exception):
    """Raised by a lowering whose kernel has not passed its check, to fall back on the reference."""


class Examiner(Protocol):
    """Answers a lowering's questions about a call that was chosen by a trial.

    Only a lowering knows a call's real kernels and its real batch, since it comes after every
    derivative and every `vmap`.
    """

    def passes(self, backend: Backend, launches: Iterable[Any]) -> bool:
        """Returns whether all these launches of the back end's kernels have passed on this GPU."""

    def vendor_for(self, choice: "Choice", batch: int) -> Backend | None:
        """Returns the chosen vendor with the algorithm for this batch, or None to pass it over."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """The back end that a call is traced for, and then those that may stand in for it.

    Tracing cannot know where a program will run, or whether it will be exported. Every primitive
    therefore carries the choice to its lowering. One of the back ends runs anywhere, unless the
    first was named and is no vendor.
    """

    backends: tuple[Backend, ...]  # the best first
    named: bool = False  # whether the user asked for the first by name, which forbids a fallback
    exportable: bool = False  # whether this is inside `jaxrnn.export`, which allows our calls
    examiner: Examiner | None = None  # if a trial had a part in the choice

    @property
    def best(self) -> Backend:
        return self.backends[0]

    def next_best(self) -> "Choice":
        """Returns the choice without its first back end, for derivatives that a vendor lacks."""
        return dataclasses.replace(self, backends=self.backends[1:], named=False)

    def require(self, backend: Backend, launches: Iterable[Any]) -> None:
        """Raises `Unchecked` unless these launches may run. A named back end's always may."""
        if self.examiner and not self.named and not self.examiner.passes(backend, launches):
            raise Unchecked

    def lower(self, platform: str | None, context: Any, rule: Callable[[Backend], Any]) -> Any:
        """Returns `rule(backend)` for the back end that serves this lowering.

        If that one comes to an unchecked kernel, the back end that runs anywhere takes its place.
        """
        try:
            return rule(self.backend_for(platform, context))
        except Unchecked:
            return rule(self.backend_for(None, context))

    def backend_for(self, platform: str | None, context: Any) -> Backend:
        """Returns the first back end for the platform, or else the one that runs anywhere.

        Plain `jax.export.export` refuses custom calls, so it always gets the latter. A named back
        end is never replaced: on the wrong platform it raises `UnsupportedError`.
        """
        if self.named:
            if self.best.platform in (None, platform):
                return self.best
            why = f"it needs platform {self.best.platform}, and the program is for another platform"
            raise UnsupportedError.naming(self.best.name, why)
        if context.module_context.lowering_parameters.for_export and not self.exportable:
            platform = None
        by_platform = {backend.platform: backend for backend in reversed(self.backends)}
        return by_platform.get(platform) or by_platform[None]

    def __repr__(self) -> str:
        return self.best.label
