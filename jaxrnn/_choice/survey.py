"""Finds the trial for a case, and the kernel launches that `tune` should check.

This runs in a child process, since `tune` itself must not open the GPU. The launches are found by
lowering typical programs, without compiling or running them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn._backends import REFERENCE
from jaxrnn._choice import measure
from jaxrnn._choice.trial import Trial
from jaxrnn._core.backend import Backend, Case, Choice
from jaxrnn._core.devices import device_of


@dataclasses.dataclass(eq=False)
class _Collector:
    """An examiner that notes every launch and passes it."""

    launches: dict[str, dict[Any, None]] = dataclasses.field(default_factory=dict)

    def passes(self, backend: Backend, launches: Iterable[Any]) -> bool:
        self.launches.setdefault(backend.label, {}).update(dict.fromkeys(launches))
        return True

    def vendor_for(self, choice: Choice, batch: int) -> Backend | None:
        return choice.best


def survey(case: Case, devices: int, backends: list[Backend]) -> tuple[Trial, dict[str, list[Any]]]:
    """Returns the case's trial on the default device, and for each label its kernels' launches.

    They are the launches of inference, of a gradient and of a gradient penalty, each of `y`, of the
    final state and of both, with the case's own batch spread over that many devices.
    """
    trial, collector = Trial.of(case, device_of(()), backends), _Collector()
    for backend in trial.candidates:
        if backend.needs_trial and not backend.is_vendor:
            choice = Choice((backend, REFERENCE), examiner=collector)
            _lower_programs(dataclasses.replace(trial.case, batch=case.batch), choice, devices)
    return trial, {label: list(launches) for label, launches in collector.launches.items()}


def _lower_programs(case: Case, choice: Choice, devices: int) -> None:
    """Lowers the programs that `survey` lists, so that the choice's examiner sees each launch."""
    # The steps make no difference to a launch, and the data are drawn only for their shapes.
    data = jax.eval_shape(lambda: measure.random_data(dataclasses.replace(case, steps=2)))
    if devices > 1:
        whole = jax.NamedSharding(jax.sharding.AbstractMesh((devices,), ("devices",)), jax.P())
        data = jax.tree.map(lambda array: array.update(sharding=whole), data)
    values, _ = measure.jobs_of(case, choice)
    for part, order in itertools.product([slice(0, 1), slice(1, 2), slice(0, 2)], range(3)):
        program = jax.jit(functools.partial(_derivative, values, part, order))
        program.trace(*data).lower(lowering_platforms=(str(choice.best.platform),))


def _derivative(values: Any, part: slice, order: int, primals: Any, flags: Any) -> Any:
    """Returns some outputs (order 0), a loss's gradient (1) or a gradient penalty's (2)."""

    def size(tree: Any) -> Any:
        return sum(jnp.square(array).sum(dtype=jnp.float32) for array in jax.tree.leaves(tree))

    def outputs(primals: Any) -> Any:
        return values(primals, flags)[part]

    gradient = jax.grad(lambda primals: size(outputs(primals)))
    penalty_gradient = jax.grad(lambda primals: size(gradient(primals)[1]))  # [1] is that of x
    return [outputs, gradient, penalty_gradient][order](primals)
