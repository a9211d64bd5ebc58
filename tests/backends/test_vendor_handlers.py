"""The custom calls themselves, as both vendors have them: buffers, reserves and handles."""

import itertools

import numpy as np
import pytest
from cases import assert_close
from direct import FULL, NONE, expected, ffi, floats, train
from fakes import ERRORS


@pytest.mark.parametrize(
    "direction, name, value",
    [
        ("forward", "w", floats(10)),
        ("forward", "x", floats(5, 3)),
        ("forward", "x", floats(0, 3, 4)),
        ("forward", "x", np.zeros((5, 3, 4), np.int32)),
        ("forward", "h0", floats(1, 2, 7)),
        ("forward", "h0", floats(1, 3, 8)),
        ("forward", "c0", floats(1, 3, 0)),
        ("forward", "c0", np.zeros((1, 3, 7), np.float16)),
        ("forward", "lengths", FULL[:2]),
        ("forward", "lengths", FULL.astype(np.int64)),
        ("forward", "lengths", FULL + 1),
        ("forward", "y", floats(4, 3, 7)),
        ("forward", "h", floats(1, 3, 6)),
        ("forward", "c", floats(3, 7)),
        ("forward", "reserve", floats(9)),
        ("forward", "cell", "elman"),
        ("backward", "y", floats(5, 3, 6)),
        ("backward", "dy", floats(5, 2, 7)),
        ("backward", "dh", floats(2, 3, 7)),
        ("backward", "dc", floats(0)),
        ("backward", "dw", floats(3)),
        ("backward", "dx", floats(5, 3, 3)),
        ("backward", "dh0", floats(1, 3, 1)),
        ("backward", "dc0", floats(1, 1, 7)),
    ],
)
def test_a_wrong_buffer_is_named(direction, name, value, vendor):
    with pytest.raises(ERRORS, match=f"jaxrnn: {name} must"):
        ffi(vendor.name, direction, **{name: value})
    vendor.assert_ledger({"forward calls": 0, "backward calls": 0})


@pytest.mark.parametrize(
    "direction, changes, message",
    [
        ("forward", {"known_lengths": FULL[:2]}, "lengths must have B = 3 entries"),
        ("forward", {"known_lengths": -FULL}, r"lengths must lie in 0\.\.5"),
        ("forward", {"known_lengths": FULL, "lengths": FULL}, "known_lengths must be empty"),
        ("backward", {"aliased": False}, "must be aliased"),
    ],
)
def test_a_wrong_call_is_refused(direction, changes, message, vendor):
    with pytest.raises(ERRORS, match=message):
        ffi(vendor.name, direction, **changes)


def test_float16_buffers(vendor):
    assert_close(train(vendor.name, NONE, dtype="float16"), expected(vendor.name), 5e-3)


def test_a_reserve_that_the_library_has_outgrown_is_computed_again(faked, fake):
    fake["extra_reserve_bytes"] = 1 << 16
    assert_close(train(faked.name, FULL), expected(faked.name))
    assert fake["forward calls"] == 2


@pytest.mark.parametrize("change", ["extra_weight_bytes", "shift_matrices", "shift_biases"])
def test_another_weight_layout_is_refused(change, faked, fake):
    fake[change] = 4
    with pytest.raises(ERRORS, match="unknown weight layout"):
        train(faked.name, FULL, "persist_static small_h")
    assert fake["forward calls"] == 0


def test_the_fake_spends_a_reserve(faked):
    """The alias would pass its tests without this quirk, and prove nothing."""
    out = ffi(faked.name, "forward")
    first = ffi(faked.name, "backward", y=out["y"], reserve=out["reserve"])
    second = ffi(faked.name, "backward", y=out["y"], reserve=first["spent_reserve"])
    assert np.abs(np.subtract(first["dx"], second["dx"])).max() > 1e-2


def test_handles_are_pooled_by_device_and_stream(faked, fake):
    first = fake["device"]
    for _, device, stream in itertools.product(range(2), (first, -first), (0, 1)):
        fake["device"], fake["stream"] = device, stream
        train(faked.name, FULL)
    assert fake[f"{faked.name}Create"] == 4


@pytest.mark.parametrize("extra_reserve_bytes", [0, 1 << 16])
def test_scratch_on_a_side_stream_is_kept_apart_from_the_main_stream(
    extra_reserve_bytes, faked, fake
):
    fake["side stream"], fake["extra_reserve_bytes"] = 1, extra_reserve_bytes
    assert_close(train(faked.name, NONE, "persist_static"), expected(faked.name))
    assert fake["scratch races"] == 0


def test_a_failed_call_on_a_side_stream_waits_before_it_gives_scratch_back(faked, fake):
    weights = {"cudnn": "cudnnRNNBackwardWeights_v8", "miopen": "miopenRNNBackwardWeightsSeqTensor"}
    fake["side stream"] = fake[f"fail {weights[faked.name]}"] = 1
    with pytest.raises(ERRORS, match="BackwardWeights"):
        train(faked.name, NONE)
    assert fake["scratch races"] == 0


def test_scratch_on_the_main_stream_costs_no_wait(faked, fake):
    train(faked.name, NONE)
    assert fake["allocate"] == 2
    assert fake["syncs"] == 0
