"""Polynomials: a normal form in which different spellings of one formula compare equal.

A polynomial is a sum of terms, each a number times a product of atoms. An atom is whatever is not
multiplied out: a block of an array (`View`), a matrix product, an applied function, or a `Sum`
whose grouping must be kept. So `(1 - z)*n + z*h` and `n + z*(h - n)` are the same polynomial.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxrnn._fuse.recognition.views import View
from jaxrnn._ops.loop.body import Unfusable

# This bounds the work on a step that is no cell. A standard cell has far fewer terms.
_MOST_TERMS = 256


class Mismatch(Unfusable):
    """Raised when the states cannot be shown to be those of a standard cell. It says why."""

    def __init__(self, reason: str = "its formula is that of no LSTM, GRU or simple RNN") -> None:
        super().__init__(reason)


class Product(NamedTuple):
    """The atom `source @ matrix`, which sums over `depth` units of the source."""

    source: View
    matrix: View
    depth: int

    @property
    def factor(self) -> tuple[View, int]:
        """The left factor with its depth. Products that share it can share one matrix."""
        return self.source, self.depth


class Applied(NamedTuple):
    """The atom `function(argument)`, where the function is "logistic", "tanh", "relu" or "exp"."""

    function: str
    argument: "Polynomial"


class Sum(NamedTuple):
    """The atom for two addends, such as an input and a bias, that meet before any other joins.

    They stay together because regrouping a sum would change its rounding.
    """

    left: "Polynomial"
    right: "Polynomial"


def leaves(atom: Any) -> list[Any]:
    """Returns the atoms that a `Sum` adds, at any depth. Any other atom is its own only leaf."""
    if not isinstance(atom, Sum):
        return [atom]
    return [leaf for side in atom for inner in side.linear() for leaf in leaves(inner)]


class Polynomial:
    """An immutable sum of terms. `terms` maps each set of atoms to its numerical factor.

    No atom is ever squared: a product that would do so raises `Mismatch`.

    The terms keep the order of the program, so that every process traces the same sums.
    """

    def __init__(self, terms: Iterable[tuple[frozenset[Any], float]] = ()) -> None:
        total: dict[frozenset[Any], float] = {}
        for atoms, factor in terms:
            total[atoms] = total.get(atoms, 0) + factor
        self.terms = {atoms: factor for atoms, factor in total.items() if factor}
        if len(self.terms) > _MOST_TERMS:
            raise Mismatch
        self._key = frozenset(self.terms.items())

    @classmethod
    def of(cls, *atoms: Any, times: float = 1) -> "Polynomial":
        """Returns the single term that is `times` the product of the atoms."""
        return cls([(frozenset(atoms), times)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + other.times(-1)

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        pairs = list(itertools.product(self.terms.items(), other.terms.items()))
        if any(left & right for (left, _), (right, _) in pairs):
            raise Mismatch
        return Polynomial((left | right, a * b) for (left, a), (right, b) in pairs)

    def times(self, number: float) -> "Polynomial":
        return Polynomial((atoms, number * factor) for atoms, factor in self.terms.items())

    @property
    def constant(self) -> float:
        return self.terms.get(frozenset(), 0)

    def applied(self, function: str) -> list[Applied]:
        """Returns the uses of a function, but for those within another's argument."""
        atoms = dict.fromkeys(itertools.chain.from_iterable(self.terms))
        return [atom for atom in atoms if isinstance(atom, Applied) and atom.function == function]

    def factored(self, atom: Any) -> tuple["Polynomial", "Polynomial"]:
        """Returns p and q, such that this is `p + atom * q`."""
        terms = self.terms.items()
        rest = Polynomial((atoms, factor) for atoms, factor in terms if atom not in atoms)
        return rest, Polynomial((atoms - {atom}, x) for atoms, x in terms if atom in atoms)

    def linear(self) -> dict[Any, float]:
        """Returns the factor of each atom, and under None the constant.

        Raises `Mismatch` if a term has more than one atom.
        """
        if any(len(atoms) > 1 for atoms in self.terms):
            raise Mismatch
        return {next(iter(atoms), None): factor for atoms, factor in self.terms.items()}
