"""Our declarations of cuDNN and the CUDA driver, against NVIDIA's headers."""

import os
import re
import sys
from pathlib import Path

import pytest
from cudnn_double import HERE, LIB, compile_source

HEADERS = "cudnn.h", "cuda.h", "cuda_runtime_api.h", "crt/host_defines.h"


def include_folders():
    """Those in JAXRNN_NVIDIA_INCLUDE, then those of NVIDIA's wheels and of a toolkit."""
    named = os.environ.get("JAXRNN_NVIDIA_INCLUDE", "").split(os.pathsep)
    candidates = [Path(folder) for folder in named if folder]
    candidates += [folder for path in sys.path for folder in Path(path).glob("nvidia/*/include")]
    candidates.append(Path("/usr/local/cuda/include"))
    folders = []
    for header in HEADERS:
        folders.append(next((f for f in candidates if (f / header).exists()), None))
        if folders[-1] is None:
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up(f"{header} was not found: docs/cudnn.md says how to get it")
    return folders


def test_functions_and_constants_match_the_real_headers():
    api = (LIB / "cudnn/api.h").read_text()
    constants = re.findall(r"\b(k[A-Z]\w*) = \d+[,;] +// (CUD\w+)", api)
    assert [name for name, _ in constants] == re.findall(r"\b(k[A-Z]\w*) =", api) != []
    source = (HERE / "declarations.h").read_text()
    source += "".join(f"SAME_CONSTANT({name}, {real})\n" for name, real in constants)
    options = [option for folder in include_folders() for option in ("-isystem", folder)]
    compile_source(source, "-fsyntax-only", *options)
