"""Sums of products of atoms, in which any two spellings of one formula are equal."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxrnn._fuse.recognition.views import View
from jaxrnn._ops.loop.body import Unfusable

_MOST_TERMS = 256


class Mismatch(Unfusable):
    """The states are not known to be those of a standard cell."""

    def __init__(self, reason: str = "its formula is that of no LSTM, GRU or simple RNN") -> None:
        super().__init__(reason)


class Product(NamedTuple):
    """`source @ matrix`, which sums `depth` units of the source."""

    source: View
    matrix: View
    depth: int

    @property
    def factor(self) -> tuple[View, int]:
        return self.source, self.depth


class Applied(NamedTuple):
    function: str
    argument: "Polynomial"


class Sum(NamedTuple):
    """Two addends, such as an input and a bias, that meet before any other joins them."""

    left: "Polynomial"
    right: "Polynomial"


def leaves(atom: Any) -> list[Any]:
    """Returns the atoms that a `Sum` adds, at any depth. Any other atom is its own only leaf."""
    if not isinstance(atom, Sum):
        return [atom]
    return [leaf for side in atom for inner in side.linear() for leaf in leaves(inner)]


class Polynomial:
    """Its atoms are `View`s, `Product`s, `Sum`s and `Applied` functions, none ever squared.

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
        """Returns the factor of each atom, and under None the constant. No term may have two."""
        if any(len(atoms) > 1 for atoms in self.terms):
            raise Mismatch
        return {next(iter(atoms), None): factor for atoms, factor in self.terms.items()}
