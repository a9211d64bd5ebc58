"""`python -m jaxrnn tune`: trials ahead of time, and a report of them."""

import argparse
import dataclasses
import itertools
from typing import Any

import jax.numpy as jnp

from jaxrnn._choice import records, trials
from jaxrnn._choice.choose import explain
from jaxrnn._choice.settings import default_implementation
from jaxrnn._choice.supervisor import Inconclusive
from jaxrnn._core.arguments import check_precision
from jaxrnn._core.arrays import FLOAT_TYPES
from jaxrnn._core.backend import Case
from jaxrnn._core.cell import CELLS
from jaxrnn._core.devices import device_of
from jaxrnn._core.weights import Sizes

_WIDEST = 16_384
_STANDARD_SET = [
    "--hidden-size 128 --batch-size 1",
    "--hidden-size 64 --dtype bfloat16",
    "--hidden-size 128 --batch-size 256 --cell gru --resets",
    "--hidden-size 256 --bidirectional --lengths",
    "--hidden-size 512",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Checks and times each implementation on the default device, and stores what it finds. "
        "With no arguments it runs a standard set; with several values, every combination."
    )
    add = parser.add_argument
    add("--hidden-size", type=_size, nargs="+", metavar="H")
    add("--batch-size", type=_size, nargs="+", default=[32], metavar="B", help="default: 32")
    add("--cell", nargs="+", choices=CELLS, default=["lstm"], help="default: lstm")
    types = [dtype.name for dtype in FLOAT_TYPES]
    add("--dtype", nargs="+", choices=types, default=["float32"], help="default: float32")
    add("--precision", help="as in jnp.dot, such as highest")
    add("--proj-size", type=_size, metavar="P")
    add("--bidirectional", action="store_true")
    add("--lengths", action="store_true", help="for calls with lengths")
    add("--resets", "--mask", action="store_true", help="for calls with resets or a mask")
    add("--single-step", action="store_true", help="for jaxrnn.cells, and not a network")


def cases_of(parser: argparse.ArgumentParser, given: argparse.Namespace) -> list[Case]:
    if given.hidden_size is not None:
        return _cases(parser, given)
    if any(getattr(given, name) != value for name, value in vars(parser.parse_args([])).items()):
        parser.error("--hidden-size is needed with any other option")
    return [
        case for line in _STANDARD_SET for case in _cases(parser, parser.parse_args(line.split()))
    ]


def tune(cases: list[Case]) -> bool:
    """Whether every trial came to an end and found no fault."""
    device = device_of(())
    with default_implementation(None):
        return all([_tune(case, device) for case in dict.fromkeys(map(trials.coarse, cases))])  # noqa: C419


def _tune(case: Case, device: Any) -> bool:
    print(flush=True)
    folder = records.folder()
    try:
        with records.taking_turns(folder, patience=trials.TOTAL_SECONDS):
            record = trials.run(case, device)
            stored = records.store(record, folder)
    except Inconclusive as reason:
        print(f"UNKNOWN: the trial of {records.describe(case)} {reason}", flush=True)
        return False
    print(dataclasses.replace(explain(case, ()), record=record), flush=True)
    if not stored:
        print("  not stored: set JAXRNN_CACHE_DIR to a writable folder")
    return all(verdict.refused or not verdict.failure for verdict in record.verdicts.values())


def _cases(parser: argparse.ArgumentParser, given: argparse.Namespace) -> list[Case]:
    try:
        precision = check_precision(given.precision)
    except ValueError as error:
        parser.error(f"--{error}")
    if given.proj_size and not all("w_proj" in CELLS[c].optional_weights for c in given.cell):
        parser.error("--proj-size needs --cell lstm")
    flags = ("resets",) if given.resets else ("lengths",) * given.lengths
    if given.single_step and (flags or given.proj_size or given.bidirectional or given.precision):
        parser.error("--single-step takes only --cell, --hidden-size, --batch-size and --dtype")
    if given.single_step and not all(CELLS[name].saved for name in given.cell):
        parser.error("--single-step needs --cell lstm or gru")
    combinations = itertools.product(given.cell, given.hidden_size, given.batch_size, given.dtype)
    return [
        Case(
            operation="cell" if given.single_step else "network",
            dtype=jnp.dtype(dtype),
            cell=CELLS[cell],
            sizes=Sizes(1, 1 + given.bidirectional, hidden, hidden, given.proj_size or hidden),
            variants=("w_proj",) * bool(given.proj_size),
            precision=None if given.single_step else precision,
            batch=batch,
            flags=flags,
        )
        for cell, hidden, batch, dtype in combinations
    ]


def _size(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _WIDEST:
        raise argparse.ArgumentTypeError(
            f"must be a whole number from 1 to {_WIDEST}, got {text!r}"
        )
    return int(text)
