"""What XLA's GPU compiler makes of the benchmark's jobs. Only `make stand-in-gpu` runs these."""

import collections
import functools
from typing import NamedTuple

import h100
import jax
import jax.numpy as jnp
import loops
import pytest

import jaxrnn
from benchmarks import contenders
from benchmarks.workloads import JOBS, WORKLOADS

pytestmark = pytest.mark.usefixtures("lenient_promotion")  # for the scan


class Model(NamedTuple):
    name: str
    dtype: str
    ragged: bool = False

    @property
    def workload(self):
        return next(workload for workload in WORKLOADS["gpu"] if workload.name == self.name)

    @property
    def h_size(self):
        """Of one layer's `h` at all steps."""
        w = self.workload
        return (1 + w.bidirectional) * w.steps * w.batch * w.hidden

    def __str__(self):
        return f"{self.name}-{self.dtype}" + "-ragged" * self.ragged


SPEECH = Model("speech", "bfloat16")
RAGGED_GRU = Model("policy", "bfloat16", ragged=True)
BOTH_DIRECTIONS = Model("tagger", "bfloat16")
# For each job, how many passes besides the kernels and the products may write an array as large as
# `h`, and how many megabytes the whole program reads and writes, to within 5%.
#
# Training has one pass, for the loss's slope and `h` shifted by a step. The penalty has that twice,
# and the terms that its second adjoint takes. Lengths add the zeroing of `x`, `y` and their
# derivatives, and two directions add the copies that flip sequences and stack weights.
BUDGETS = {
    SPEECH: {"infer": (0, 135), "train": (1, 637), "penalty": (4, 1948)},
    Model("speech", "float32"): {"infer": (0, 271), "train": (1, 1187), "penalty": (4, 3383)},
    RAGGED_GRU: {"infer": (2, 101), "train": (3, 389), "penalty": (6, 1188)},
    Model("policy", "float32"): {"infer": (0, 135), "train": (1, 683), "penalty": (5, 2354)},
    BOTH_DIRECTIONS: {"infer": (4, 74), "train": (6, 280), "penalty": (15, 749)},
}
KERNELS_OF_A_LAYER = {
    "infer": {"cuda_forward": 1},
    "train": {"cuda_forward": 1, "cuda_adjoint": 1},
    "penalty": {"cuda_forward": 1, "cuda_tangent": 1, "cuda_adjoint": 2},
}


@functools.cache
def program(model, job, implementation="cuda", devices=1):
    def apply(network, x):
        steps, batch = model.workload.steps, model.workload.batch
        lengths = jnp.arange(batch) % steps + 1 if model.ragged else None
        if implementation != "scan":
            return contenders.apply_ours(implementation, {"lengths": lengths}, network, x)
        # In one direction, zeroing the padding before and after gives the same `y`.
        real = (jnp.arange(steps)[:, None] < lengths)[..., None] if model.ragged else True
        return jnp.where(real, contenders.apply_scan(1, network, jnp.where(real, x, 0)), 0)

    def loss(network, x):
        return jnp.sum(apply(network, x) ** 2)

    def tangent(network, x):
        return jnp.sum(jax.jvp(functools.partial(apply, network), (x,), (x,))[1] ** 2)

    jobs = {
        "infer": apply,
        "train": jax.grad(loss, (0, 1)),
        "penalty": jax.grad(lambda network, x: jnp.sum(jax.grad(loss, 1)(network, x) ** 2)),
        "hessian product": lambda w, x: jax.jvp(lambda w: jax.grad(loss)(w, x), (w,), (w,))[1],
        "gradient of a tangent": jax.grad(tangent),
        "per-example gradients": jax.vmap(jax.grad(loss), (None, 1)),
    }
    with jax.enable_x64(False):
        arguments = jax.eval_shape(lambda: model.workload.draw(model.dtype))
        return h100.compiled(jobs[job], *arguments, devices)


def kernels(launches):
    kinds = (each.kind for each in launches)
    return collections.Counter(kind for kind in kinds if kind not in ("pass", "product"))


def collectives(compiled):
    return {
        opcode for opcode in h100.opcodes(compiled) if opcode.startswith(("all-", "collective"))
    }


def traffic(launches):
    """In bytes, if every launch moves each of its arrays once."""
    return sum(array.bytes for each in launches for array in each.reads + each.writes)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("model", BUDGETS, ids=str)
class TestEveryJob:
    def test_kernels_take_the_place_of_every_loop(self, model, job):
        launches, layers = h100.launches(program(model, job)), model.workload.layers
        assert kernels(launches) == {k: n * layers for k, n in KERNELS_OF_A_LAYER[job].items()}
        assert "while" not in h100.opcodes(program(model, job))
        assert "while" in h100.opcodes(program(model, job, "scan"))

    def test_few_passes_surround_the_kernels(self, model, job):
        launches, (most, megabytes) = h100.launches(program(model, job)), BUDGETS[model][job]
        passes = [
            each
            for each in launches
            if each.kind == "pass" and any(a.size >= model.h_size for a in each.writes)
        ]
        assert len(passes) <= most, passes
        assert traffic(launches) <= 1.05e6 * megabytes

    def test_temporary_memory_is_no_more_than_a_scan_needs(self, model, job):
        ours, scan = (program(model, job, name).memory_analysis() for name in ("cuda", "scan"))
        assert ours.temp_size_in_bytes <= 1.05 * scan.temp_size_in_bytes


@pytest.mark.parametrize(
    "model, job",
    [(model, job) for model in BUDGETS if model.dtype == "bfloat16" for job in JOBS]
    + [(SPEECH, j) for j in ("hessian product", "gradient of a tangent", "per-example gradients")],
    ids=str,
)
def test_bfloat16_has_no_float32_sums_or_products(model, job):
    launches = h100.launches(program(model, job))
    assert {factor.dtype for each in launches for factor in each.factors} == {"bf16"}
    written = (array for each in launches for array in each.writes)
    assert not [a for a in written if a.dtype == "f32" and a.size >= 3 * model.h_size]


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    "model", [SPEECH, Model("policy", "float32", ragged=True), BOTH_DIRECTIONS], ids=str
)
def test_a_batch_on_four_devices_is_never_gathered(model, job):
    sharded = program(model, job, devices=4)
    assert collectives(sharded) == (set() if job == "infer" else {"all-reduce"})
    first = next(each for each in h100.launches(sharded) if each.kind == "cuda_forward")
    assert model.h_size // 4 in {array.size for array in first.writes}


@pytest.mark.parametrize("job", ["infer", "train"])
@pytest.mark.parametrize(
    "model", [Model("speech", "float32"), RAGGED_GRU, Model("tagger", "float16")], ids=str
)
def test_cudnn_takes_a_whole_stack_in_one_call(model, job):
    compiled = program(model, job, "cudnn")
    calls = ["cudnn_forward", "cudnn_backward"] if job == "train" else ["cudnn_forward"]
    assert kernels(h100.launches(compiled)) == dict.fromkeys(calls, 1)
    assert "while" not in h100.opcodes(compiled)


def test_cudnn_keeps_a_batch_on_four_devices():
    assert collectives(program(RAGGED_GRU, "train", "cudnn", devices=4)) == {"all-reduce"}


@pytest.mark.parametrize("job", ["infer", "train"])
def test_a_fused_cell_keeps_only_its_recurrent_products_in_the_loop(job):
    p, first, x = loops.arguments(steps=64, batch=32, inputs=48, hidden=128)
    apply = jaxrnn.fuse(lambda p, x: loops.model(p, first, x)[1])
    gradient = jax.grad(lambda p, x: jnp.sum(apply(p, x) ** 2), (0, 1))
    shapes = jax.eval_shape(lambda: (p, x))
    program = h100.compiled(apply if job == "infer" else gradient, *shapes)
    outside = [launch for launch in h100.launches(program) if launch.kind == "product"]
    # That of x; then its gradient and three of weights, two of which XLA may join.
    assert len(outside) in {"infer": [1], "train": [4, 5]}[job]
    assert "while" in h100.opcodes(program)
