"""Writes the kernels' source as C++ string literals: `embed.py OUTPUT HEADER...`."""

import sys
from pathlib import Path


def main() -> None:
    output, *headers = map(Path, sys.argv[1:])
    entries = (
        f'{{"{header.as_posix().rpartition("lib/")[2]}", R"text({header.read_text()})text"}},\n'
        for header in headers
    )
    output.write_text("".join(entries))


if __name__ == "__main__":
    main()
