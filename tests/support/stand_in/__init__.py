"""A stand-in for an NVIDIA GPU, under JAX's real CUDA plugin. `docs/stand-in-gpu.md` describes it.

It says nothing about hardware or speed.
"""

import json
import os
import sys

from compilers import emulator_script

from stand_in.build import OWN, build

# Whether this process sees the stand-in. It is slow, so the largest tests shrink on it.
IS_IN_USE = "STAND_IN_NAME" in os.environ
# The name that the driver reports, and then the ledger's entries.
MODELS = {
    "h100": ("NVIDIA H100 80GB HBM3", 90, 132, 227 << 10),
    "l4": ("NVIDIA L4", 89, 58, 99 << 10),
}
# Triton's products need tensor cores, which the translation of PTX lacks, so cuBLAS takes them all.
_FLAGS_FOR_RUNNING = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"


def environment(
    model="h100", gpus=1, favours=None, sabotage="true", real_compilers=False, settings=()
):
    """Returns the environment in which a process sees the stand-in, and builds it if need be.

    Args:
        model: A key of `MODELS`.
        gpus: How many devices there are, up to eight.
        favours: "cuda", "cudnn" or "reference". `time.perf_counter` then becomes a clock by which
            that implementation wins every trial.
        sabotage: A shell command that edits our kernels' source before each compilation.
        real_compilers: Whether to use NVIDIA's `ptxas` and NVRTC, and XLA's default flags. No
            kernel then runs, so this serves only to look at compiled programs and their cost.
        settings: Further entries of the fakes' ledger, such as `{"exclusive": 1}`.
    """
    folders = build()
    name, *numbers = MODELS[model]
    ledger = dict(zip(("architecture", "multiprocessors", "shared bytes"), numbers, strict=True))
    ledger |= {"gpus": gpus, "driver version": 13000, "runs nothing": real_compilers}
    site = folders.built / ("real" if real_compilers else "own")
    toolkit = site / "nvidia/cu13"
    flags = f"--xla_gpu_cuda_data_dir={toolkit} {'' if real_compilers else _FLAGS_FOR_RUNNING}"

    def ahead_of(variable, *values, separator=os.pathsep):
        return {
            variable: separator.join(filter(None, map(str, [*values, os.getenv(variable, "")])))
        }

    return os.environ | {
        **ahead_of("PATH", toolkit / "bin"),
        **ahead_of("LD_LIBRARY_PATH", toolkit / "lib"),
        **ahead_of("PYTHONPATH", site, folders.plugin, OWN / "site"),
        **ahead_of("XLA_FLAGS", flags, separator=" "),
        "CUDA_ROOT": str(toolkit),
        "JAX_PLATFORMS": "cuda,cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "STAND_IN_EMULATED": str(folders.built / "emulated"),
        "STAND_IN_FAVOURS": favours or "",
        "STAND_IN_LOCKS": str(folders.built / "locks"),
        # Records are stored under the GPU's name, so none of these can pass for a real one.
        "STAND_IN_NAME": f"Stand-in for {name}",
        "STAND_IN_NVRTC": emulator_script(folders.library, sabotage, ["-O1", "-w"]),
        "STAND_IN_PYTHON": sys.executable,
        "STAND_IN_SETTINGS": json.dumps(ledger | dict(settings)),
        "STAND_IN_TRANSLATED": str(folders.built / "translated"),
    }
