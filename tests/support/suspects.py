"""A back end that needs a trial on the CPU, with a fault to order; and a user's process with it."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from cases import case

from jaxrnn._backends import BACKENDS, Cpu

CASE = case("tanh", steps=9)


def _while_running(y, function):
    """Returns an array like `y` of what `function` returns, or of zeros, in each run."""

    def fill():
        return np.full(y.shape, function() or 0, y.dtype)

    return jax.pure_callback(fill, jax.ShapeDtypeStruct(y.shape, y.dtype))


def _sleeping(*seconds):
    """Returns a function whose first calls take that long."""
    remaining = iter(seconds)
    return lambda: time.sleep(next(remaining, 0))


def _abort(cause):
    """Ends as a C++ library does, with a long stack trace after the cause."""
    frames = (f"    @ 0x{n:012x} frame_{n}()" for n in range(100))
    print(cause, *frames, sep="\n", file=sys.stderr, flush=True)
    os.abort()


def _moving(y):
    """Zero, with the derivative of `y`."""
    return y - jax.lax.stop_gradient(y)


FAULTS = {
    "none": lambda y: y,
    "values": lambda y: y.at[-1, -1, -1].add(0.1),
    "gradient": lambda y: y + 0.1 * _moving(y),
    "nan": lambda y: y.at[-1, -1, -1].set(jnp.nan),
    "bits": lambda y: y + _while_running(y, lambda: np.random.default_rng().uniform(0, 1e-6)),
    "crash": lambda y: os.kill(os.getpid(), signal.SIGSEGV),
    "signal": lambda y: os.kill(os.getpid(), signal.SIGTERM),
    "hang": lambda y: y + _while_running(y, _sleeping(0, 1000)),
    "slow first run": lambda y: y + _while_running(y, _sleeping(4)),
    "slow compilation": lambda y: time.sleep(4) or y,
    "abort": lambda y: _abort("Check failed: the cause"),
    "abort for memory": lambda y: _abort("CUDA_ERROR_OUT_OF_MEMORY"),
    "memory": lambda y: y + np.ones(2**50).sum(),
}


@dataclasses.dataclass(frozen=True)
class Suspect(Cpu):
    name, needs_trial = "cuda", True

    fault: str = "none"
    version: str = "1.0"

    def versions(self):
        return self.version

    def run_network(self, choice, stack):
        if self.fault == "dropped row":
            ((weights,),) = stack.layers
            weights = dataclasses.replace(weights, w_hh=weights.w_hh.at[13].set(0))
            return super().run_network(choice, dataclasses.replace(stack, layers=((weights,),)))
        y, state = super().run_network(choice, stack)
        return FAULTS[self.fault](y), state


class OtherSuspect(Suspect):
    name = "cudnn"


def counting_children(started):
    """Stands in for `subprocess.Popen`."""

    def start(*args, real=subprocess.Popen, **options):
        started.append(real(*args, **options))
        return started[-1]

    return start


def main():
    if sys.argv[1:]:
        jax.distributed.initialize(
            sys.argv[1],
            2,
            int(sys.argv[2]),
            cluster_detection_method="deactivate",
            coordinator_bind_address=sys.argv[1],
        )
    del BACKENDS["cpu"]
    BACKENDS["cuda"], children = Suspect(), []
    subprocess.Popen = counting_children(children)
    with warnings.catch_warnings(record=True) as caught:
        y, _ = CASE.rnn(CASE.x, CASE.state)
    warned = [str(one.message) for one in caught if one.category is RuntimeWarning]
    said = str(CASE.rnn.explain(CASE.x))
    print(json.dumps({"y": y.tolist(), "children": len(children), "said": said, "warned": warned}))
