"""The back end for NVIDIA's cuDNN, which it calls through `lib/vendor/cudnn`."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax import lax

from jaxrnn._backends.layout import WeightLayout
from jaxrnn._backends.vendor import Vendor
from jaxrnn._core import native
from jaxrnn._core.backend import Case, Choice
from jaxrnn._core.cell import Cell
from jaxrnn._core.stack import Stack
from jaxrnn._core.weights import Sizes
from jaxrnn._ops.activation import primitive as activation
from jaxrnn._ops.vendor.call import VendorCall

# The widest H for which each persistent algorithm is tried. SMALL_H has one limit for inference and
# one for training, which are PyTorch's.
_SMALL_H = {"lstm": (192, 128), "gru": (192, 128), "tanh": (384, 256), "relu": (384, 256)}
_PERSIST_STATIC_H = 1024

native.keep_batch_sharded(("jaxrnn_cudnn_activation_",))


@dataclasses.dataclass(frozen=True)
class Cudnn(Vendor):
    """Runs networks and activations on cuDNN, with one of its three RNN algorithms.

    In the timings in `docs/cudnn.md`, SMALL_H beats STANDARD wherever it runs, so it is the
    default. PERSIST_STATIC can be many times faster or slower, so only a trial selects it. If the
    GPU refuses a persistent algorithm, or the rows differ in length, the handler takes STANDARD.
    """

    name, title, platform = "cudnn", "cuDNN", "cuda"
    operations = ("network", "activation")
    # For each layer, then direction: the input matrix, the recurrent matrix and any projection.
    layout = WeightLayout(within_layer=itertools.product)
    saved: ClassVar = {"lstm": 5, "gru": 6, "tanh": 1, "relu": 1}

    algorithm: str = "small_h"
    keeps_float16: bool = False  # whether to compute in float16, where PERSIST_STATIC is fastest
    strict: bool = False  # whether a refused algorithm is an error, as it must be in a trial

    @property
    def label(self) -> str:
        return f"{self.name} {self.algorithm}" + (" float16" if self.keeps_float16 else "")

    def lacking(self, cell: Cell, variants: Sequence[str], sizes: Sizes) -> list[str]:
        names = [name for name in variants if name != "w_proj"]
        if "w_proj" in variants and sizes.output >= sizes.hidden:
            names.append(f"w_proj with P = {sizes.output}, which must be below H = {sizes.hidden}")
        return super().lacking(cell, names, sizes)

    def unsuited(self, case: Case) -> str | None:
        return "it would round the state to float16 at every step" if self.keeps_float16 else None

    def candidates(self, case: Case, strict: bool = False) -> list[Self]:
        """Returns a configuration for each algorithm that suits the case.

        Those that a GPU is more likely to refuse come later.
        """
        own = dataclasses.replace(self.configured(case), strict=strict)
        algorithms, hidden = ["standard"], case.sizes.hidden
        if not case.flags and _may_persist(case.sizes, case.dtype):
            widest_in_inference, _ = _SMALL_H[case.cell.name]
            if hidden <= widest_in_inference:
                algorithms.append("small_h")
            if hidden <= _PERSIST_STATIC_H:
                algorithms.append("persist_static")
        found = [dataclasses.replace(own, algorithm=algorithm) for algorithm in algorithms]
        may_keep_float16 = case.dtype == np.float16 and _allows_tf32(case.precision)
        if "persist_static" in algorithms and may_keep_float16:
            found.insert(-1, dataclasses.replace(found[-1], keeps_float16=True))
        return found

    def compute_type(self, stack: Stack) -> np.dtype:
        if self.keeps_float16 and all(part.dtype == np.float16 for part in stack.state):
            return stack.dtype
        return super().compute_type(stack)

    def attributes(self, call: VendorCall, dtype: np.dtype, training: bool) -> dict[str, Any]:
        # A caller's wider state can overrule `keeps_float16`, and the trial then no longer applies.
        algorithm = "small_h" if self.keeps_float16 and dtype != np.float16 else self.algorithm
        too_wide = algorithm == "small_h" and call.sizes.hidden > _SMALL_H[call.cell.name][training]
        if algorithm == "standard" or too_wide or not _may_persist(call.sizes, dtype):
            algorithm = ""
        elif self.strict:
            algorithm += " only"
        return {"algorithms": algorithm, "allow_tf32": _allows_tf32(call.precision)}

    def max_steps(self, cell: Cell, sizes: Sizes, batch: int) -> int:
        return 65_535 if sizes.layers * sizes.directions * batch * sizes.hidden < 2**31 else 0

    def reserve_bytes(self, cell: Cell, sizes: Sizes, x: Any) -> int:
        """Returns a bound on the bytes that training saves, by the layout of cuDNN 9.19."""
        steps, batch, _ = x.shape
        passes, itemsize = sizes.layers * sizes.directions, np.dtype(x.dtype).itemsize
        values = passes * self.saved[cell.name] * sizes.hidden
        values += (sizes.layers - 1) * sizes.directions * sizes.hidden  # between the layers
        if sizes.output != sizes.hidden:
            values += passes * (sizes.hidden + sizes.output)
        return steps * batch * values * itemsize + 4096  # for a header and alignment

    def run_activation(self, choice: Choice, function: Any, *arrays: jax.Array) -> jax.Array:
        return activation.run(choice, function, *arrays)


def _may_persist(sizes: Sizes, dtype: np.dtype) -> bool:
    """Returns whether a persistent algorithm could run: none takes float64 or a projection."""
    return dtype != np.float64 and sizes.output == sizes.hidden


def _allows_tf32(precision: Any) -> bool:
    """Returns whether cuDNN may round the factors of its products to TF32.

    A named dot algorithm gets true float32, which is the nearest that cuDNN has to any of them.
    """
    return isinstance(precision, tuple) and lax.Precision.HIGHEST not in precision
