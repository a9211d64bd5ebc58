"""The command `python -m jaxrnn tune`, which runs trials ahead of time and prints them."""

import argparse
import dataclasses
import functools
import itertools
from pathlib import Path

import jax.numpy as jnp

from jaxrnn._backends import BACKENDS, REFERENCE
from jaxrnn._choice import records, supervisor
from jaxrnn._choice.first_use import TOTAL_SECONDS
from jaxrnn._choice.records import Record
from jaxrnn._choice.report import report
from jaxrnn._choice.survey import survey
from jaxrnn._choice.trial import Trial, coarse, winners
from jaxrnn._core.arguments import check_precision
from jaxrnn._core.arrays import FLOAT_TYPES
from jaxrnn._core.backend import Case
from jaxrnn._core.cell import CELLS
from jaxrnn._core.weights import Sizes

_WIDEST = 16_384  # the largest size that an option takes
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
    add("--devices", type=_size, default=1, metavar="N", help="that share the batch; default: 1")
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
    """Returns the cases that the options ask for, or the standard set if there are no options."""
    if given.hidden_size is not None:
        return _cases(parser, given)
    if any(getattr(given, name) != value for name, value in vars(parser.parse_args([])).items()):
        parser.error("--hidden-size is needed with any other option")
    return [
        case for line in _STANDARD_SET for case in _cases(parser, parser.parse_args(line.split()))
    ]


def tune(cases: list[Case], devices: int) -> bool:
    """Runs and prints the trials, and returns whether each came to an end and found no fault.

    This process never opens the GPU. In exclusive-process mode it would lock its own children out.
    """
    try:
        print(supervisor.ask(report), flush=True)
    except supervisor.Inconclusive as reason:
        print(f"UNKNOWN: the trials {reason}", flush=True)
        return False
    # Inside `shard_map` a call sees one device's batch, and so does a vendor under a mesh.
    shards = [dataclasses.replace(case, batch=-(-case.batch // devices)) for case in cases]
    work = dict.fromkeys([*((case, devices) for case in cases), *((case, 1) for case in shards)])
    timed: dict[Case, Record] = {}
    successes = [_tune(case, count, timed) for case, count in work]  # a failure stops no other
    return all(successes)


def _tune(case: Case, devices: int, timed: dict[Case, Record]) -> bool:
    """Runs, stores and prints one case's trial and checks. Returns whether all ended without fault.

    `timed` holds the records of this command so far, since several batches may share a trial.
    """
    print(flush=True)
    folder, backends = records.folder(), list(BACKENDS.values())
    try:
        trial, launches = supervisor.ask(functools.partial(survey, case, devices, backends))
        names = {candidate.name for candidate in trial.candidates if candidate != REFERENCE}
        entrants = [backend for backend in backends if backend.name in names]
        with records.taking_turns(folder, patience=TOTAL_SECONDS):
            record = timed.get(trial.case) or _run_again(trial, folder)
            stored = records.store(record, folder)
            for backend in winners(case, record, entrants)[0]:
                if backend.label in launches:
                    record = trial.check(record, backend, launches[backend.label])
                    stored = records.store(record, folder)
    except supervisor.Inconclusive as reason:
        print(f"UNKNOWN: the trial of {records.describe(coarse(case))} {reason}", flush=True)
        return False
    timed[trial.case] = record
    fastest, reasons = winners(case, record, entrants)
    print(f"fastest: {fastest[0].label if fastest else REFERENCE.label}")
    print(*(f"  not {name}: {why}" for name, why in reasons.items()), record, sep="\n", flush=True)
    if not stored:
        print("  not stored: set JAXRNN_CACHE_DIR to a writable folder")
    return not any(verdict.is_fault for verdict in record.verdicts.values())


def _run_again(trial: Trial, folder: Path | None) -> Record:
    """Returns new verdicts, with the checks that have passed before, as for a user's programs."""
    earlier = trial.load(folder)
    return dataclasses.replace(trial.run(), checked=earlier.checked if earlier else {})


def _cases(parser: argparse.ArgumentParser, given: argparse.Namespace) -> list[Case]:
    """Returns a case for each combination of the options' values. Exits if they conflict."""
    try:
        precision = check_precision(given.precision)
    except ValueError as error:
        parser.error(f"--{error}")
    if given.proj_size and not all("w_proj" in CELLS[c].optional_weights for c in given.cell):
        parser.error("--proj-size needs --cell lstm")
    flags: tuple[str, ...] = ()
    if given.resets or given.lengths:
        flags = ("resets",) if given.resets else ("lengths",)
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
            variants=("w_proj",) if given.proj_size else (),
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
