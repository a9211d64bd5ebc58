"""The sweeps as custom calls to the CPU kernels in `lib/cpu`."""

import jax

from jaxrnn._algebra import Arrays
from jaxrnn._sweeps import stages
from jaxrnn._sweeps.ports import PARAMETERS, Sweep, result_shape


def run(sweep: Sweep, values: Arrays, ports: Arrays) -> Arrays:
    def kernel(values: Arrays, ports: Arrays, results: tuple[str, ...]) -> Arrays:
        dtype = values["x"].dtype
        call = jax.ffi.ffi_call(
            f"jaxrnn_{sweep.config.cell}_{sweep.kind}_v1",
            [jax.ShapeDtypeStruct(result_shape(name, values), dtype) for name in results],
        )
        prefix = "" if sweep.kind == "forward" else "d"
        outputs = call(
            *values.values(),
            *ports.values(),
            operands=" ".join([*values, *(prefix + name for name in ports)]),
            results=" ".join(prefix + name for name in results),
            reverse=sweep.config.reverse,
        )
        return dict(zip(results, outputs, strict=True))

    if sweep.kind == "tangent":
        # Only forward mode has tangents of the parameters, so the kernel does without them.
        return stages.project_outside(sweep, PARAMETERS, kernel, values, ports)
    return kernel(values, ports, sweep.results)
