"""The programs that a GPU would get, and the calls that no vendor serves. No fake."""

import functools
import re

import jax
import numpy as np
import pytest
from cases import case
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


def test_too_many_elements_are_unsupported(vendor):
    x = jax.ShapeDtypeStruct((2**27, 5, 4), np.float32)
    with pytest.raises(jaxrnn.UnsupportedError, match="elements"):
        jax.eval_shape(loss_on(vendor.name), CASE.rnn, x)
