"""The shapes that are timed, and the weights and input that every contender gets."""

import dataclasses

import jax
import numpy as np

import jaxrnn

JOBS = ("infer", "train", "penalty")


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    cell: str
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int = 1
    bidirectional: bool = False

    def flops(self, job: str) -> int:
        """Of the matrix products that the job cannot do without."""
        directions, gates = 1 + self.bidirectional, {"LSTM": 4, "GRU": 3}[self.cell]
        inputs = self.inputs + (self.layers - 1) * directions * self.hidden
        each = 2 * self.steps * self.batch * directions * gates * self.hidden
        products = {"infer": 1, "train": 3, "penalty": 6}[job]
        # The penalty wants no gradient of x at its end.
        spared = self.inputs if job == "penalty" else 0
        return each * (products * (inputs + self.layers * self.hidden) - spared)

    def draw(self, dtype: str) -> tuple[jaxrnn.LSTM | jaxrnn.GRU, jax.Array]:
        """A network, and time-major input for it."""
        network = getattr(jaxrnn, self.cell).init(
            jax.random.key(0),
            self.inputs,
            self.hidden,
            num_layers=self.layers,
            bidirectional=self.bidirectional,
            dtype=dtype,
        )
        x = np.random.default_rng(0).normal(size=(self.steps, self.batch, self.inputs))
        return network, jax.numpy.asarray(x, dtype)

    def ragged_lengths(self) -> np.ndarray:
        """Returns lengths in random order, evenly spread up to T. About half the steps are real."""
        lengths = np.ceil(self.steps * np.arange(1, self.batch + 1) / self.batch)
        return np.random.default_rng(0).permutation(lengths).astype("int32")

    def real_share(self) -> float:
        """Returns the share of the steps that are real with `ragged_lengths`."""
        return float(self.ragged_lengths().mean()) / self.steps


WORKLOADS = {
    "cpu": [
        Workload("stream", "LSTM", 256, 1, 128, 128),
        Workload("long", "LSTM", 1024, 8, 32, 64),
        Workload("policy", "GRU", 64, 64, 64, 128),
        Workload("tagger", "LSTM", 50, 16, 128, 128, layers=2, bidirectional=True),
        Workload("speech", "LSTM", 100, 16, 256, 512),
    ],
    "gpu": [
        Workload("stream", "LSTM", 256, 1, 128, 128),
        Workload("long", "LSTM", 2048, 16, 64, 64),
        Workload("policy", "GRU", 128, 256, 128, 128),
        Workload("series", "LSTM", 365, 256, 32, 256),
        Workload("tagger", "LSTM", 64, 32, 256, 256, layers=2, bidirectional=True),
        Workload("speech", "LSTM", 400, 32, 512, 512),
        Workload("lm", "LSTM", 128, 64, 1024, 1024, layers=2),
    ],
}

# Shapes that those miss. The default must not lose to a scan on them either.
CORNERS = [
    Workload("one-step", "LSTM", 1, 1, 128, 128),
    Workload("one-wide-step", "GRU", 1, 64, 256, 512),
    Workload("narrow", "LSTM", 512, 4, 4, 8),
    Workload("wide", "LSTM", 16, 4, 256, 1024),
    Workload("crowd", "GRU", 16, 1024, 16, 32),
    Workload("odd", "LSTM", 37, 7, 19, 101, layers=2, bidirectional=True),
]


def default_platform() -> str:
    return "cpu" if jax.default_backend() == "cpu" else "gpu"
