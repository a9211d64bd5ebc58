"""Values and first-order gradients through the vendors' real handlers, against the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import CELLS, assert_close, case, cast
from checks import LENGTHS, REAL, check
from fakes import FLOAT

import jaxrnn
from jaxrnn._backends import BACKENDS


@pytest.mark.parametrize("cell", CELLS)
def test_ragged_bidirectional_stack_is_one_call(cell, vendor):
    check(vendor.name, cell, case(cell, layers=2, directions=2), LENGTHS)
    vendor.assert_ledger({"forward calls": 1, "backward calls": 1, "weights calls": 1})


@pytest.mark.parametrize("cell, bias", [("lstm", False), ("gru", "ih"), ("gru", "hh")])
def test_full_rows_with_absent_biases(cell, bias, vendor):
    check(vendor.name, cell, case(cell, bias=bias))


@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_reverse(lengths, vendor):
    check(vendor.name, "gru", case("gru"), lengths, reverse=True)


@pytest.mark.parametrize("dtype, tolerance", [("bfloat16", 2e-2), ("float16", 3e-3)])
def test_16_bit_networks_run_in_float32(dtype, tolerance, vendor):
    check(vendor.name, "lstm", case("lstm", dtype=dtype), tolerance=tolerance)
    vendor.assert_ledger({"forward type": FLOAT, "backward type": FLOAT})


def test_the_state_of_a_16_bit_network_counts_past_256(vendor):
    weights = jaxrnn.Weights(np.zeros((1, 4)), np.zeros((1, 4)), np.full(4, 20.0))
    counter = jaxrnn.LSTM([[cast(weights, "bfloat16")]])
    state = (np.zeros((1, 1), "float32"), np.full((1, 1), 0.25, "float32"))
    y, (_, c) = counter(cast(np.zeros((1001, 1)), "bfloat16"), state, implementation=vendor.name)
    assert y.dtype == "bfloat16"
    assert c.item() == pytest.approx(1001.25, abs=1e-3)


@pytest.mark.parametrize("traced", [True, False])
def test_chunks_of_a_ragged_bidirectional_stack(traced, monkeypatch, vendor):
    short = type("Short", (type(BACKENDS[vendor.name]),), {"max_steps": lambda *_: 3})
    monkeypatch.setitem(BACKENDS, vendor.name, short())
    check(vendor.name, "lstm", case("lstm", layers=2, directions=2), LENGTHS, traced)
    vendor.assert_ledger({"backward calls": 2 * 2 * 2})


def test_nan_in_the_state_of_an_empty_row_reaches_no_weight(vendor):
    c = case("gru")
    state = np.where((LENGTHS == 0)[None, :, None], np.float32(np.nan), c.state)

    def loss(rnn, state):
        return rnn(c.x, state, lengths=LENGTHS, implementation=vendor.name)[0].sum()

    gradient = jax.jit(jax.grad(loss))
    assert_close(gradient(c.rnn, state), gradient(c.rnn, c.state))


def test_dropout_draws_the_same_mask_as_the_reference(vendor):
    c = case("tanh", layers=2)
    options = {"dropout": 0.5, "key": jax.random.key(0)}
    got = c.rnn(c.x, implementation=vendor.name, **options)
    assert_close(got, c.rnn(c.x, implementation="reference", **options))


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


def test_eager_calls_compile_once_for_all_lengths(caplog, vendor):
    c = case("tanh")

    def run(lengths):
        def call(x):
            return c.rnn(x, c.state, lengths=lengths, implementation=vendor.name)[0]

        return call(c.x), jax.vjp(call, c.x)[1](np.ones((3, 5, 7), "float32"))

    run(np.array([1, 4, 3]))
    with jax.log_compiles():
        y, _ = run(LENGTHS)
        run(np.array([5, 5, 5]))
    assert "Compiling" not in caplog.text
    assert_close(y, oracle.run("tanh", *cast(c.args, "float64"), REAL)[0])
