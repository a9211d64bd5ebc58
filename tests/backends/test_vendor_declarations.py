"""Our declarations of the vendors' libraries, against their real headers."""

import os
import re
import sys
from pathlib import Path

import pytest
from compilers import HERE, LIB
from fakes import compile_source

DECLARED = {
    "cuda": ["cuda/api.h", "runtime/cuda_driver.h"],
    "cudnn": ["vendor/cudnn/api.h"],
    "miopen": ["vendor/miopen/api.h"],
}


def find(headers, variable, usual, give_up):
    """The folder of each header: among those in the environment variable, then the usual ones."""
    candidates = [Path(f) for f in os.environ.get(variable, "").split(os.pathsep) if f] + usual
    folders = [next((f for f in candidates if (f / h).exists()), None) for h in headers]
    if None in folders:
        give_up(f"{headers[folders.index(None)]} was not found: the docs say how to set {variable}")
    return folders


def compare(vendor, folders):
    api = "".join((LIB / path).read_text() for path in DECLARED[vendor])
    constants = re.findall(r"\b(k[A-Z]\w*) = \d+[,;] +// (\w+)", api)
    assert [name for name, _ in constants] == re.findall(r"\b(k[A-Z]\w*) =", api) != []
    source = f'#include "{HERE}/declarations/{vendor}.h"\n'
    source += "".join(f"SAME_CONSTANT({name}, {real})\n" for name, real in constants)

    folders = [f for f in folders if f != Path("/usr/include")]  # naming it breaks libstdc++
    options = [option for folder in folders for option in ("-isystem", folder)]
    compile_source(source, "-fsyntax-only", *options)


@pytest.mark.parametrize("library, header", [("cudnn", "cudnn.h"), ("cuda", "nvrtc.h")])
def test_nvidia(library, header):
    headers = header, "cuda.h", "cuda_runtime_api.h", "crt/host_defines.h"
    usual = [folder for path in sys.path for folder in Path(path).glob("nvidia/*/include")]
    usual.append(Path("/usr/local/cuda/include"))
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    compare(library, find(headers, "JAXRNN_NVIDIA_INCLUDE", usual, give_up))


def test_miopen(tmp_path):
    headers = "miopen/miopen.h", "hip/hip_runtime_api.h"
    usual = [Path("/opt/rocm/include"), Path("/usr/include")]
    folders = find(headers, "JAXRNN_ROCM_INCLUDE", usual, pytest.skip)
    # MIOpen's build writes these two, so its source tree lacks them.
    (tmp_path / "miopen").mkdir()
    (tmp_path / "miopen/config.h").write_text("#define MIOPEN_BACKEND_HIP 1\n")
    (tmp_path / "miopen/export.h").write_text("#define MIOPEN_EXPORT\n")
    compare("miopen", [*folders, tmp_path])
