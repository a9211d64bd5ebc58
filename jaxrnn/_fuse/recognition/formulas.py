"""Matches the polynomials of a step's new states against the LSTM, the GRU and the simple RNN.

`polynomial.py` explains polynomials and their atoms. A failed match raises `Mismatch`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxrnn._fuse.recognition.polynomial import Applied, Mismatch, Polynomial, Product, leaves
from jaxrnn._fuse.recognition.reader import StepGraph
from jaxrnn._fuse.recognition.views import View
from jaxrnn._network.networks import GRU, LSTM, Network, SimpleRNN

_of = Polynomial.of


@dataclasses.dataclass(frozen=True)
class Formula:
    """A recognised cell, with a linear polynomial for each gate's pre-activation.

    The gates are in the network's order. Each pre-activation is split into `from_h` and `from_x`.
    """

    network: type[Network]
    activation: str
    states: tuple[View, ...]  # h, and then any c
    from_h: tuple[Polynomial, ...]  # products of h, and the bias that a GRU's r multiplies
    from_x: tuple[Polynomial, ...]  # all the rest


def is_bias(atom: Any, step: StepGraph) -> bool:
    """Returns whether an atom, or the None of a constant, is the same for all steps and rows."""
    views = filter(None, leaves(atom))
    return all(isinstance(v, View) and v.value not in step.varying and not v.rows for v in views)


def match(new: Mapping[View, Polynomial], step: StepGraph) -> Formula:
    """Returns the standard cell that takes each state to its `new` value, or raises `Mismatch`."""
    if len(new) == 2:
        # An LSTM's new h has one term, and its new c has two.
        h, c = sorted(new, key=lambda state: len(new[state].terms))
        return _formula(LSTM, "tanh", (h, c), _lstm_gates(c, new[h], new[c]), step)
    ((h, new_h),) = new.items()
    for activation in ("tanh", "relu"):
        for applied in new_h.applied(activation):
            if new_h == _of(applied):
                return _formula(SimpleRNN, activation, (h,), [applied.argument], step)
    return _gru(h, new_h, step)


def _only(atoms: list[Applied]) -> Applied:
    if len(atoms) != 1:
        raise Mismatch
    return atoms[0]


def _lstm_gates(c: View, new_h: Polynomial, new_c: Polynomial) -> list[Polynomial]:
    """Returns the pre-activations of i, f, g and o, if `c' = f*c + i*g` and `h' = o*tanh(c')`."""
    added, kept = new_c.factored(c)
    i, f, o = (_only(part.applied("logistic")) for part in (added, kept, new_h))
    g = _only(added.applied("tanh"))
    if new_c != _of(f, c) + _of(i, g) or new_h != _of(o, Applied("tanh", new_c)):
        raise Mismatch
    return [gate.argument for gate in (i, f, g, o)]


def _gru(h: View, new_h: Polynomial, step: StepGraph) -> Formula:
    """Returns the GRU's formula, if `h' = (1 - z)*n + z*h` with `n = tanh(outer + r*inner)`."""
    z, n = _only(new_h.applied("logistic")), _only(new_h.applied("tanh"))
    r = _only(n.argument.applied("logistic"))
    outer, inner = n.argument.factored(r)
    if new_h == _of(h) + _of(z, n) - _of(z, h):
        # A network would have to write z as 1 - σ(-a), which loses a small z's digits.
        raise Mismatch("its update gate weights the candidate, where a network's weights the state")
    if new_h != _of(n) + _of(z, h) - _of(z, n):
        raise Mismatch
    gru = _formula(GRU, "tanh", (h,), [r.argument, z.argument, outer + _products(inner, h)], step)
    bias = inner - _products(inner, h)
    if _products(outer, h) or not all(is_bias(atom, step) for atom in bias.linear()):
        raise Mismatch
    return dataclasses.replace(gru, from_h=(*gru.from_h[:2], inner))


def _products(gate: Polynomial, h: View) -> Polynomial:
    """Returns the terms of a pre-activation that multiply the whole of `h` by a matrix."""
    products = ((a, x) for a, x in gate.linear().items() if isinstance(a, Product))
    return Polynomial((frozenset([a]), x) for a, x in products if a.factor == (h, h.width))


def _formula(
    network: Any, activation: str, states: Any, gates: list[Any], step: StepGraph
) -> Formula:
    """Returns the formula with each pre-activation split into its products of h and the rest.

    Raises `Mismatch` if the rest depends on the state in any other way.
    """
    from_h = tuple(_products(gate, states[0]) for gate in gates)
    from_x = tuple(gate - recurrent for gate, recurrent in zip(gates, from_h, strict=True))
    for atom in (atom for gate in from_x for atom in gate.linear()):
        view = atom.source if isinstance(atom, Product) else atom
        reads_state = isinstance(view, View) and view.value in step.state_dependent
        if reads_state or isinstance(view, Applied):
            raise Mismatch
    # A network would work out a shared gate twice, as in an MGU, and multiply by zeros for one that
    # does not see h.
    if not all(from_h) or len(set(gates)) < len(gates):
        raise Mismatch
    return Formula(network, activation, states, from_h, from_x)
