"""A near miss never matches. JAXRNN_MUTANTS sets how many the slow test draws."""

import collections
import os
import random

import pytest
from mutants import mutants
from spellings import SPELLINGS, SQUARE, UNEQUAL, spelt
from stepwise import assert_same, recognise, with_gradients, with_tangents


def check(names, sizes, count):
    """Many a mutant is still a standard cell, with other weights. It must equal its own steps."""
    every = [(n, s, *each) for n in names for s in sizes for each in mutants(spelt(n, s))]
    counts, wrong = collections.Counter(of=len(every)), []
    for name, size, change, make in random.Random(0).sample(every, count):
        loop = make()
        recognised = recognise(loop)
        counts["recognised" if recognised else "declined"] += 1
        if recognised:
            backwards = "gradient" in change or counts["recognised"] % 10 == 0
            counts["in reverse mode"] += backwards
            try:
                assert_same(loop, recognised, derive=with_gradients if backwards else with_tangents)
            except AssertionError as error:
                wrong.append(f"{name} at {size}, with {change}: {error}")
    print(dict(counts))
    assert not wrong, "\n".join(wrong)
    assert min(counts["declined"], counts["recognised"]) > count / 10


def test_mutants_of_one_spelling():
    check(["reset_and_masked"], [UNEQUAL], 60)


@pytest.mark.slow
def test_mutants_of_every_spelling():
    check(SPELLINGS, [UNEQUAL, SQUARE], int(os.environ.get("JAXRNN_MUTANTS", 300)))
