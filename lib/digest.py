"""Writes a C++ file that defines a hash of the GPU's sources: `digest.py OUTPUT SOURCE...`.

The records of trials are stored under that hash. It leaves out the sources that run only on a CPU,
so that a change to those voids no record.
"""

import hashlib
import sys
from pathlib import Path

_GPU_SOURCES = (
    "cell.h",
    "cuda/",
    "ffi/",
    "runtime/api.h",
    "runtime/cuda_driver.h",
    "runtime/device_scratch.",
    "vendor/",
)


def main() -> None:
    output, *sources = map(Path, sys.argv[1:])
    # Neither the checkout's place, the order of the arguments nor the line endings may count.
    texts = sorted((s.as_posix().rpartition("lib/")[2], s.read_text("utf-8")) for s in sources)
    texts = [(name, text) for name, text in texts if name.startswith(_GPU_SOURCES)]
    digest = hashlib.sha256("".join(f"{name}\0{text}\0" for name, text in texts).encode())
    value = digest.hexdigest()[:16]
    output.write_text(f'namespace jaxrnn {{ extern const char kSourceDigest[] = "{value}"; }}\n')


if __name__ == "__main__":
    main()
