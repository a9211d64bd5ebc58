"""The programs that a GPU would get, and the calls that no vendor serves. No fake."""

import functools
import re

import jax
import numpy as np
import pytest
from cases import build, case
from checks import custom_calls, lowered
from fakes import VENDORS, Vendor

import jaxrnn
from jaxrnn._core import native

CASE = case("lstm", layers=2, directions=2)


@pytest.fixture(params=VENDORS)
def vendor(request):
    return Vendor(request.param, None)


def loss_on(name):
    return lambda rnn, x, lengths=None: rnn(x, lengths=lengths, implementation=name)[0].sum()


def test_inference_is_one_call_with_no_reserve(vendor):
    program = lowered(vendor.library.platform, loss_on(vendor.name), CASE.rnn, CASE.x)
    assert custom_calls(program) == [vendor.target("forward")]
    assert "tensor<0xui8>" in program


def test_a_gradient_is_the_pair_with_an_aliased_reserve(vendor):
    gradient = jax.grad(loss_on(vendor.name))
    program = lowered(vendor.library.platform, gradient, CASE.rnn, CASE.x, np.array([1, 2, 3]))
    assert custom_calls(program) == [vendor.target("forward"), vendor.target("backward")]
    assert (
        set(custom_calls(program))
        <= native.module.registrations()[vendor.library.platform.upper()].keys()
    )
    assert "output_tuple_indices = [4], operand_index = 6" in program
    assert "stablehlo.while" not in program


def test_constant_lengths_become_an_attribute(vendor):
    loss = functools.partial(loss_on(vendor.name), lengths=[2, 4, 3])
    program = lowered(vendor.library.platform, loss, CASE.rnn, CASE.x)
    assert re.search(r"known_lengths = \S*\s?\[?2, 4, 3", program)


def test_none_picks_no_vendor_for_a_gpu_that_is_elsewhere(vendor):
    program = lowered(vendor.library.platform, loss_on(None), CASE.rnn, CASE.x)
    assert "custom_call @jaxrnn" not in program


def test_another_platform_is_refused(vendor):
    loss, own = loss_on(vendor.name), vendor.library.platform
    for platform, function in [
        ("cpu", loss),
        ("cuda" if own == "rocm" else "rocm", jax.grad(loss)),
    ]:
        with pytest.raises(jaxrnn.UnsupportedError, match=f"'{vendor.name}'.*platform {own}"):
            lowered(platform, function, CASE.rnn, CASE.x)


@pytest.mark.parametrize(
    "reason, rnn, arguments",
    [
        ("mask", CASE.rnn, {"mask": np.ones((3, 5), bool)}),
        ("resets", CASE.rnn, {"resets": np.ones((3, 5), bool)}),
        ("peepholes", case("lstm", peepholes=True).rnn, {}),
        ("gate_clip", build("lstm", CASE.weights, gate_clip=3.0), {}),
        ("activation", build("lstm", CASE.weights, activation="relu"), {}),
        ("gate_activation", build("lstm", CASE.weights, gate_activation="hard_sigmoid"), {}),
        ("reset_after", build("gru", case("gru").weights, reset_after=False), {}),
    ],
)
def test_what_a_library_lacks_is_declined(reason, rnn, arguments, vendor):
    with pytest.raises(jaxrnn.UnsupportedError, match=reason):
        rnn(CASE.x, implementation=vendor.name, **arguments)


@pytest.mark.parametrize("shape, reason", [("b, 5, 4", "symbolic"), (f"{2**27}, 5, 4", "elements")])
def test_shapes_that_a_library_cannot_take_are_declined(shape, reason, vendor):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    with pytest.raises(jaxrnn.UnsupportedError, match=reason):
        jax.eval_shape(loss_on(vendor.name), CASE.rnn, x)
