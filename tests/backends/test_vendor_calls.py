"""The calls that reach a vendor's library: how a long sequence is cut, and what is spared."""

import jax
import jax.numpy as jnp
import oracle
import pytest
from cases import assert_close, case, cast
from checks import LENGTHS, check

from jaxrnn._backends import BACKENDS


@pytest.mark.parametrize("traced", [True, False])
def test_chunks_of_a_ragged_bidirectional_stack(traced, monkeypatch, vendor):
    short = type("Short", (type(BACKENDS[vendor.name]),), {"max_steps": lambda *_: 3})
    monkeypatch.setitem(BACKENDS, vendor.name, short())
    check(vendor.name, "lstm", case("lstm", layers=2, directions=2), LENGTHS, traced)
    vendor.assert_ledger({"backward calls": 2 * 2 * 2})


def test_only_traced_lengths_cost_a_sync(faked, fake):
    c = case("tanh")

    def loss(x, lengths):
        return jnp.sum(c.rnn(x, lengths=lengths, implementation=faked.name)[0] ** 2)

    def run(function, *args):
        jitted = jax.jit(jax.grad(function))
        return fake.counting(lambda: jitted(c.x, *args), "syncs")

    assert run(loss, None)[1] == [0]
    traced, syncs = run(loss, LENGTHS)
    assert syncs == [2]
    for constant in (LENGTHS, jnp.asarray(LENGTHS)):
        known, syncs = run(lambda x, constant=constant: loss(x, constant))
        assert syncs == [0]
        assert_close(known, traced)


def test_inference_saves_nothing(faked, fake):
    c = case("lstm")
    with jax.disable_jit():
        got = c.rnn(c.x, c.state, implementation=faked.name)
    assert_close(got, oracle.run("lstm", *cast(c.args, "float64")))
    assert fake["forward calls"] > 0
    assert fake["training"] == 0
