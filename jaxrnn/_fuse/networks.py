"""Finds the standard cells that a network would run more slowly on a CPU than their own loop.

The limits here lie where the two cross in `benchmarks/sweep.py`, on two cores of AMD's Zen 3.
"""

import jax

from jaxrnn._fuse.mapping import Mapping
from jaxrnn._fuse.recognition.call import NetworkCall
from jaxrnn._ops.loop import graph

# A network takes each row by itself, which costs as much as XLA spends on this many gates' units.
_UNITS_FOR_A_ROW = 20
# XLA spends as much on starting a step, if it has to, as a network does on this many rows.
_ROWS_FOR_A_STEP = 12
# Each member of an ensemble costs a network as much at every step as this many multiply-adds cost
# XLA, and as much again as this many steps for its preparation.
_WEIGHTS_FOR_A_MEMBER, _STEPS_FOR_A_MEMBER = 256, 32
# Joining each gate's own matrix into one pays only if the matrix is then used often enough. This
# gives the steps that it takes, by the number of weights. The largest copies wait for new pages.
_STEPS_FOR_JOINING = {1 << 15: 8, 1 << 22: 64}


class Slower(Exception):
    """A standard cell is better not run as a network. The text says why."""


def check_speed(call: NetworkCall, mapping: Mapping) -> None:
    """Raises `Slower` if the general kernel or XLA is likely to beat the network."""
    state = call.recurrence.formula.states[0].value
    if any(map(jax.export.is_symbolic_dim, (call.loop.length, *state.shape))):
        return
    products, steps = call.recurrence.products, call.loop.length
    hidden, gates = graph.depth(products[0]), len(call.recurrence.formula.from_x)
    rows = graph.elements([state]) // hidden
    weights, name = gates * hidden * hidden, call.recurrence.formula.network.__name__
    if mapping.has_own_weights:
        is_narrow = rows * weights * steps < _WEIGHTS_FOR_A_MEMBER * (steps + _STEPS_FOR_A_MEMBER)
    else:
        is_narrow = gates * hidden < _UNITS_FOR_A_ROW and rows * mapping.size > _ROWS_FOR_A_STEP
    if is_narrow:
        raise Slower(f"it is a {name} of only {hidden} units, and a network pays for each row")
    uses = steps * max(rows * mapping.size // 8, 1)
    is_brief = any(weights > size and uses < least for size, least in _STEPS_FOR_JOINING.items())
    if len(products) > 1 and is_brief:
        raise Slower(f"it is a {name} of too few steps to repay the joining of its matrices")
