"""Finds the line of the user's own code in a traceback, for `explain` and the log."""

import itertools
import os
import sys
import sysconfig
from pathlib import Path
from traceback import walk_stack
from typing import Any

import jax

_INSTALLED = {"site-packages", "dist-packages"}
_PLUMBING = tuple(f"{folder}{os.sep}" for folder in (*jax.__path__, Path(__file__).parents[1]))
_PYTHON = sysconfig.get_path("stdlib") + os.sep, "<frozen"


def users_line(traceback: Any = None) -> str:
    """Returns `file:line:column (function)` for the innermost frame outside the libraries.

    An equation's traceback ends where its `jit` or scan begins, so the current stack continues it.
    A program that is itself installed has no such frame, and any frame outside JAX then serves.
    """
    frames = list(zip(*traceback.raw_frames(), strict=True)) if traceback else []
    frames += [(frame.f_code, frame.f_lasti) for frame, _ in walk_stack(sys._getframe())]
    code, offset = min(frames, key=lambda frame: _distance(frame[0].co_filename))
    line, _, column, _ = next(itertools.islice(code.co_positions(), offset // 2, None))
    return f"{code.co_filename}:{line}:{column} ({code.co_qualname})"


def _distance(filename: str) -> int:
    """Returns 0 for the user's own file, 1 for an installed package's, and 2 for JAX's or ours."""
    if filename.startswith(_PLUMBING):
        return 2
    if not _INSTALLED.isdisjoint(filename.split(os.sep)):
        return 1
    return 2 if filename.startswith(_PYTHON) else 0  # the standard library counts as JAX does
