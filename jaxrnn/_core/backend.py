"""The protocol of a back end, what it is asked about a call, and a choice among back ends."""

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
    """What decides which back ends can serve a call, and how fast they are."""

    operation: Literal["network", "cell", "activation", "loop"]
    dtype: np.dtype
    cell: Cell = TanhCell()  # an activation or a loop leaves this and `sizes` unread
    sizes: Sizes = Sizes(1, 1, 1, 1, 1)
    variants: tuple[str, ...] = ()
    precision: Any = None
    steps: Dimension = 1
    batch: Dimension = 1
    flags: tuple[str, ...] = ()  # which of lengths, mask and resets there are
    extras: tuple[str, ...] = ()  # what else the call asks for that no vendor library has
    lengths: Any = dataclasses.field(default=None, compare=False)

    @property
    def is_symbolic(self) -> bool:
        return any(map(jax.export.is_symbolic_dim, (self.steps, self.batch, *self.sizes)))


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """One implementation. Its fields hold what it has settled about a case.

    It is a static argument of `jit`, so equal ones share a compilation. Each check gives a reason,
    or None for no objection. A `run_` method is called while tracing, for the `operations` listed,
    and a `lower_` method while lowering the primitives that those have bound.
    """

    name: ClassVar[str]
    platform: ClassVar[str | None]  # as lowerings name it; None runs anywhere
    operations: ClassVar[tuple[str, ...]]
    needs_trial: ClassVar[bool] = False  # before `implementation=None` may take it
    is_vendor: ClassVar[bool] = False  # serves only values and first-order reverse mode
    keeps_adjoint_sums: ClassVar[bool] = False  # for a second derivative, which else derives them
    joins_groups: ClassVar[bool] = True  # in one product, if they share their weights

    @property
    def label(self) -> str:
        """Tells its `candidates` apart."""
        return self.name

    @property
    def factor_type(self) -> Any:
        """What the factors of a derivative's products may be narrowed to, if anything."""
        return None

    def unavailable(self) -> str | None:
        """What is missing on this machine. Lowering needs nothing where there is no device."""
        return None

    def unsupported(self, case: Case) -> str | None:
        """Why it cannot serve the call."""
        return None

    def unsuited(self, case: Case) -> str | None:
        """Why `implementation=None` should pass it over, though it could serve the call."""
        return None

    def versions(self) -> str:
        """Those of the libraries that it runs on. A trial's record holds only for them."""
        return ""

    def configured(self, case: Case) -> Self:
        """This back end, set up for a case that it supports."""
        return self

    def candidates(self, case: Case, strict: bool = False) -> list[Self]:
        """The set-ups that a trial compares. A `strict` one fails rather than act as another."""
        return [self.configured(case)]

    @abc.abstractmethod
    def run_network(self, choice: "Choice", stack: Stack) -> Results: ...

    def run_cell(self, choice: "Choice", cell: Cell, inputs: Arrays) -> Arrays:
        """From a step's sums and previous state, all of one type, to its new states."""
        raise NotImplementedError

    def run_activation(self, choice: "Choice", function: Any, *arrays: jax.Array) -> jax.Array:
        """Of `x`; or its gradient, of `x`, `y`, `dy` and any `accumulate`."""
        raise NotImplementedError

    def lower_sweep(self, sweep: Any, platform: str | None, context: Any, *operands: Any) -> Any:
        raise NotImplementedError

    def lower_loop(self, loop: Any, platform: str | None, context: Any, *operands: Any) -> Any:
        raise NotImplementedError

    def lower_step(self, step: Any, platform: str | None, context: Any, *operands: Any) -> Any:
        raise NotImplementedError


class Unchecked(Exception):
    """A lowering came to a kernel that has not passed its check, and so must take the reference."""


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

    backends: tuple[Backend, ...]
    named: bool = False  # nothing stands in for the first
    exportable: bool = False  # in `jaxrnn.export`, which allows our custom calls
    examiner: Examiner | None = None  # if a trial had a part in the choice

    @property
    def best(self) -> Backend:
        return self.backends[0]

    def next_best(self) -> "Choice":
        """What serves the derivatives that a vendor lacks."""
        return dataclasses.replace(self, backends=self.backends[1:], named=False)

    def require(self, backend: Backend, launches: Iterable[Any]) -> None:
        """Raises `Unchecked` unless these launches may run. A named back end's always may."""
        if self.examiner and not self.named and not self.examiner.passes(backend, launches):
            raise Unchecked

    def lower(self, platform: str | None, context: Any, rule: Callable[[Backend], Any]) -> Any:
        """Applies `rule` to the back end for a lowering, or else to the one that runs anywhere."""
        try:
            return rule(self.on(platform, context))
        except Unchecked:
            return rule(self.on(None, context))

    def on(self, platform: str | None, context: Any) -> Backend:
        """The back end for one lowering. Plain `jax.export.export` refuses custom calls."""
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
