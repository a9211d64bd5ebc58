"""What is MIOpen's own: its weight vector, its limits and its quirks."""

import jax
import numpy as np
import pytest
from cases import assert_close, case
from checks import custom_calls, lowered
from direct import FULL, RAGGED, ffi, floats, train
from fakes import ERRORS

import jaxrnn
from jaxrnn._backends import Miopen
from jaxrnn._core.weights import Sizes

PACKED, PADDED = 1, 2  # MIOpen's own numbers
SUFFIXES = "_l0", "_l0_reverse", "_l1", "_l1_reverse"


def run(rnn, x):
    return rnn(x, implementation="miopen")[0]


# Where each pass's parts begin for I=3, H=5, two layers and both directions, by the arithmetic of
# miopenGetRNNLayerParamOffset and miopenGetRNNLayerBiasOffset.
@pytest.mark.parametrize(
    "cell, ours, theirs, size, offsets",
    [
        ("lstm", "ifgo", "ifog", 1080, [(0, 60, 320, 520), (120, 220, 720, 820),
                                        (920, 940, 1000, 1020), (960, 980, 1040, 1060)]),
        ("gru", "rzn", "zrn", 810, [(0, 45, 240, 390), (90, 165, 540, 615),
                                    (690, 705, 750, 765), (720, 735, 780, 795)]),
    ],
)  # fmt: skip
def test_the_weight_vector(cell, ours, theirs, size, offsets):
    c = case(cell, inputs=3, hidden=5, layers=2, directions=2)
    want = np.full(size, np.nan, np.float32)
    for name, starts in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), offsets, strict=True):
        for suffix, start in zip(SUFFIXES, starts, strict=True):
            gates = dict(zip(ours, np.split(c.weights[name + suffix], len(ours)), strict=True))
            part = np.concatenate([gates[gate] for gate in theirs]).ravel()
            want[start : start + part.size] = part

    def there_and_back(layers):
        flat = Miopen.layout.pack(layers, len(ours), np.dtype("float32"))
        return flat, Miopen.layout.unpack(flat, Sizes(2, 2, 3, 5, 5), len(ours))

    assert_close(jax.jit(there_and_back)(c.rnn.layers), (want, c.rnn.layers), 0)


@pytest.mark.parametrize(
    "reason, options", [("w_proj", {"proj": 3}), ("no float64", {"dtype": "float64"})]
)
def test_what_miopen_lacks_is_declined(reason, options):
    c = case("lstm", **options)
    with pytest.raises(jaxrnn.UnsupportedError, match=reason):
        run(c.rnn, c.x)


def test_too_many_weights_are_declined():
    w = jax.ShapeDtypeStruct((2**15, 2**15), np.float32)
    with pytest.raises(jaxrnn.UnsupportedError, match=r"2\*\*31 elements"):
        jax.eval_shape(run, jaxrnn.SimpleRNN([[jaxrnn.Weights(w, w)]]), floats(1, 2**15))


def test_no_call_has_a_reserve_of_2_to_the_31_elements():
    def calls(function, *shape):
        x = jax.ShapeDtypeStruct(shape, np.float32)
        program = lowered("rocm", function, case("gru", hidden=8).rnn, x)
        return len(custom_calls(program)), "stablehlo.while" in program

    # A GRU saves 8 values for each unit and step, so 2**25 steps in all are one too many.
    assert calls(run, 2**15, 2**10 - 1, 4) == (1, False)
    assert calls(run, 2**15, 2**10, 4) == (2, False)
    assert calls(jax.vmap(run, (None, 0)), 2, 2**14, 2**10 - 1, 4) == (1, False)
    assert calls(jax.vmap(run, (None, 0)), 2, 2**14, 2**10, 4) == (1, True)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"dtype": "bfloat16"}, "x must be F32 or F16"),
        ({"dtype": "float64"}, "x must be F32 or F16"),
        ({"lengths": RAGGED - 1}, "lengths must be at least 1"),
        (
            {"w": floats(273), "h0": floats(1, 3, 3), "h": floats(1, 3, 3), "y": floats(5, 3, 3)},
            "no projection",
        ),
    ],
)
def test_the_handler_refuses_what_miopen_gets_wrong(changes, message, fake):
    with pytest.raises(ERRORS, match=message):
        ffi("miopen", "forward", **changes)
    assert fake["miopenRNNForward"] == 0


def test_the_handler_refuses_a_reserve_that_miopen_cannot_index(fake):
    fake["extra_reserve_bytes"] = 4 * 2**31
    with pytest.raises(ERRORS, match=r"reserve to have under 2\^31 elements"):
        ffi("miopen", "forward")


def test_only_ragged_rows_are_sorted_and_copied(fake):
    for lengths, layout in [(FULL, PACKED), (RAGGED, PADDED)]:
        train("miopen", lengths)
        assert fake["layout"] == layout


def test_the_descriptor_that_leaks_is_made_once(fake):
    for _ in range(3):
        train("miopen", FULL)
    assert fake["miopenCreateRNNDescriptor"] == 1


def test_the_fake_spoils_padding(fake):
    """The repairs would pass their tests without this quirk, and prove nothing."""
    y, _, _, _, dx, _, _ = train("miopen", RAGGED)
    for sequence in (y, dx):
        np.testing.assert_array_equal(
            np.isnan(sequence).all(-1), np.arange(5)[:, None] >= RAGGED[None]
        )
