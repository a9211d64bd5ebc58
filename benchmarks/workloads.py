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
