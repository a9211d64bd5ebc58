"""Random networks and calls for Hypothesis.

`pytest --hypothesis-profile=long -m hypothesis` draws new examples for some minutes.
"""

import dataclasses

import numpy as np
from cases import CELLS, build, case
from hypothesis import strategies as st

seeds = st.integers(0, 2**32 - 1)
SMALL = st.integers(1, 9)
# Either side of every vector width and panel, and wide enough for threads.
WIDTHS = SMALL | st.sampled_from([15, 16, 17, 31, 33, 48, 65, 97, 129, 190, 260])


@dataclasses.dataclass(frozen=True)
class Design:
    """A network apart from its numbers."""

    cell: str
    sizes: dict  # for `case`
    options: dict  # for the class

    def case(self, seed, **sizes):
        c = case(self.cell, seed=seed, **self.sizes | sizes)
        return c._replace(rnn=build(self.cell, c.weights, **self.options))


@st.composite
def designs(
    draw,
    dtypes=("float32", "float64"),
    widths=SMALL,
    variants=(),
    layers=(1, 2),
    both=True,
    cells=CELLS,
):
    """`variants` names the options that may be drawn."""
    cell, directions = draw(st.sampled_from(cells)), draw(st.integers(1, 1 + both))
    sizes = {
        "inputs": draw(widths),
        "hidden": draw(widths),
        "layers": draw(st.sampled_from(layers)),
        "directions": directions,
        "dtype": draw(st.sampled_from(dtypes)),
        "bias": draw(st.sampled_from([True, False, "ih", "hh"])),
    }
    options = {}

    def wants(name, applies):
        return name in variants and applies and draw(st.booleans())

    if wants("proj", cell == "lstm" and sizes["hidden"] > 1):
        sizes["proj"] = draw(st.integers(1, sizes["hidden"] - 1))
    if wants("peepholes", cell == "lstm"):
        sizes["peepholes"] = True
    if wants("reverse", directions == 1):
        options["reverse"] = True
    if wants("reset_after", cell == "gru"):
        options["reset_after"] = False
    if wants("gate_clip", True):
        options["gate_clip"] = draw(st.sampled_from([0.25, 1.5]))
    return Design(cell, sizes, options)


@st.composite
def grids(draw, most_cells):
    """A batch size and a number of steps."""
    batch = draw(st.integers(1, 19))
    return batch, draw(st.integers(1, most_cells // batch))


step_arguments = st.sets(st.sampled_from(["lengths", "mask", "resets"]))


def random_steps(names, batch, steps, seed):
    """The named arguments, batch-major, from rare flags to constant ones; and the real steps."""
    rng = np.random.default_rng(seed)
    mask, resets = rng.random((2, batch, steps)) < rng.choice([0, 0.15, 0.5, 0.85, 1], (2, 1, 1))
    drawn = {"lengths": rng.integers(steps + 1, size=batch), "mask": ~mask, "resets": resets}
    given = {name: drawn[name] for name in sorted(names)}
    real = np.arange(steps) < given.get("lengths", np.full(batch, steps))[:, None]
    return given, real & given.get("mask", True)
