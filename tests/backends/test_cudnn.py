"""What is cuDNN's own: projection, types, algorithms and limits."""

import jax
import numpy as np
import oracle
import pytest
from cases import assert_close, case, cast
from checks import LENGTHS, check, lowered
from direct import FULL, NONE, RAGGED, expected, ffi, floats, train
from fakes import BFLOAT16, DOUBLE, ERRORS, FLOAT, on_cudnn

import jaxrnn
from jaxrnn._backends import Cudnn
from jaxrnn._core.cell import CELLS
from jaxrnn._core.weights import Sizes

# cuDNN's own numbers.
STANDARD, PERSIST_STATIC, SMALL_H = 0, 1, 3
DEFAULT_MATH, TENSOR_OP_MATH, FMA_MATH = 0, 1, 3


@on_cudnn
def test_float64(vendor):
    check("cudnn", "lstm", case("lstm", dtype="float64"), tolerance=1e-12)
    vendor.assert_ledger({"forward type": DOUBLE, "backward type": DOUBLE})


def test_with_no_record_float16_runs_in_float32(fake):
    c = case("gru", batch=2, steps=3, hidden=200, dtype="float16")
    want = oracle.run("gru", *cast(c.args, "float64"))
    assert_close(c.rnn(c.x, c.state, implementation="cudnn"), want, 1e-3)
    assert (fake["forward type"], fake["forward algorithm"]) == (FLOAT, STANDARD)


@pytest.mark.parametrize("precision, math", [(None, DEFAULT_MATH), ("highest", FMA_MATH)])
def test_precision_reaches_both_calls(precision, math, fake):
    c = case("tanh")
    with jax.default_matmul_precision(precision):
        gradient = jax.jit(jax.grad(lambda rnn: rnn(c.x, implementation="cudnn")[0].sum()))
        jax.block_until_ready(gradient(c.rnn))
    assert fake["cudnnRNNBackwardWeights_v8"] > 0
    assert fake["forward math"] == fake["backward math"] == fake["weights math"] == math


@on_cudnn
def test_more_steps_than_cudnn_takes(vendor):
    one = np.ones((1, 1), "float32")
    running_sums = jaxrnn.SimpleRNN([[jaxrnn.Weights(one, one)] * 2], activation="relu")
    x, lengths = np.ones((2, 65_600, 1), "float32"), np.array([65_590, 7])
    y, h = running_sums(x, lengths=lengths, implementation="cudnn")
    steps, ends = np.arange(65_600)[None], lengths[:, None]
    want = np.stack([(steps + 1) * (steps < ends), np.maximum(ends - steps, 0)], axis=-1)
    np.testing.assert_array_equal(y, want)
    np.testing.assert_array_equal(h[..., 0], [lengths, lengths])


@pytest.mark.parametrize(
    "refusals, algorithm",
    [
        ([], PERSIST_STATIC),
        ([f"forward {PERSIST_STATIC}"], SMALL_H),
        ([f"backward {PERSIST_STATIC}", f"forward {SMALL_H}"], STANDARD),
        ([f"weights {PERSIST_STATIC}", f"backward {SMALL_H}"], STANDARD),
    ],
)
def test_both_calls_use_the_first_algorithm_that_the_gpu_runs(refusals, algorithm, fake):
    for refusal in refusals:
        fake[f"refuse {refusal}"] = 1
    got, counts = fake.counting(
        lambda: train("cudnn", FULL, "persist_static small_h"),
        "cudnnRNNForward",
        "cudnnGetRNNWeightParams",
    )
    assert_close(got, expected("cudnn"))
    assert fake["forward algorithm"] == fake["backward algorithm"] == algorithm
    assert counts == [1, 0]  # neither the trial nor the check of the layout is repeated


@pytest.mark.parametrize(
    "fault",
    [
        *(f"fail late {phase}" for phase in ("forward", "backward", "weights")),
        *(f"wrong {name}" for name in ("y", "h", "c", "dw", "dx", "dh0", "dc0")),
        "unwritten h",
        "unwritten dx",
    ],
)
def test_an_algorithm_that_goes_wrong_in_silence_is_passed_over(fault, fake, capfd):
    fake[f"{fault} {PERSIST_STATIC}"] = 1
    assert_close(train("cudnn", FULL, "persist_static small_h"), expected("cudnn"))
    assert fake["forward algorithm"] == fake["backward algorithm"] == SMALL_H
    # The fake's backward call refuses a wrong y, before the probe has compared anything.
    warnings = capfd.readouterr().err.count("cuDNN's persist_static failed its probe")
    assert warnings == (fault != "wrong y")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_probe_of_inference_reads_every_type(dtype, fake):
    fake[f"wrong y {PERSIST_STATIC}"] = 1
    names = "persist_static small_h"
    ffi("cudnn", "forward", dtype, algorithms=names, reserve=np.zeros(0, np.uint8))
    assert (fake["forward algorithm"], fake["backward calls"]) == (SMALL_H, 0)


def test_only_allows_any_algorithm_that_it_follows(fake):
    fake[f"refuse forward {PERSIST_STATIC}"] = 1
    assert_close(train("cudnn", FULL, "persist_static small_h only"), expected("cudnn"))
    assert fake["forward algorithm"] == SMALL_H
    train("cudnn", FULL, "only")
    assert fake["forward algorithm"] == STANDARD


@pytest.mark.parametrize(
    "fault, lengths, reason",
    [
        ("refuse backward", FULL, "refuses.*NOT_SUPPORTED"),
        ("fail late forward", FULL, "failed its probe.*cuStreamSynchronize failed"),
        ("wrong dw", FULL, r"failed its probe.*dw differs from the standard algorithm's by 0\.2"),
        ("wrong dw", RAGGED, "refuses.*rows that end early"),
    ],
)
def test_only_forbids_the_fall_back(fault, lengths, reason, fake):
    fake[f"{fault} {PERSIST_STATIC}"] = 1
    train("cudnn", lengths, "persist_static")  # which remembers its fall back
    with pytest.raises(ERRORS, match=reason) as error:
        train("cudnn", lengths, "persist_static only")
    assert ("refuses" in str(error.value)) == reason.startswith("refuses")  # as a trial reads it


def test_ragged_rows_use_the_standard_algorithm(fake):
    for lengths, algorithm in [(FULL, PERSIST_STATIC), (RAGGED, STANDARD), (FULL, PERSIST_STATIC)]:
        train("cudnn", lengths, "persist_static small_h")
        assert fake["forward algorithm"] == fake["backward algorithm"] == algorithm


@pytest.mark.parametrize("lengths, padded", [(NONE, 0), (FULL, 0), (RAGGED, 2)])
def test_only_ragged_rows_are_described_as_padded(lengths, padded, fake):
    """The fake counts the descriptors that say so, of the data's and the network's."""
    train("cudnn", lengths)
    assert [fake[f"{phase} padded"] for phase in ("forward", "backward", "weights")] == [padded] * 3


def test_a_lack_of_memory_does_not_rule_an_algorithm_out(fake):
    fake["fail allocate"] = 1
    with pytest.raises(ERRORS, match="out of memory"):
        train("cudnn", FULL, "persist_static small_h")
    fake["fail allocate"] = 0
    train("cudnn", FULL, "persist_static small_h")
    assert fake["forward algorithm"] == PERSIST_STATIC


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"algorithms": "fastest"}, "jaxrnn: algorithms must"),
        ({"algorithms": "only small_h"}, "jaxrnn: algorithms must"),
        ({"x": floats(65_536, 3, 4), "y": floats(65_536, 3, 7)}, "NOT_SUPPORTED.*65535"),
    ],
)
def test_a_wrong_call_is_refused(changes, message, fake):
    with pytest.raises(ERRORS, match=message):
        ffi("cudnn", "forward", **changes)


def test_bfloat16_buffers(fake):
    assert_close(train("cudnn", NONE, dtype="bfloat16"), expected("cudnn"), 4e-2)
    assert (fake["backward type"], fake["backward math"]) == (BFLOAT16, TENSOR_OP_MATH)


def test_the_fake_loses_an_empty_row(fake):
    """The repairs would pass their tests without this quirk, and prove nothing."""
    _, h, _, _, _, dh0, _ = train("cudnn", LENGTHS)
    assert not np.asarray(h)[0, 1].any()
    assert not np.asarray(dh0)[0, 1].any()


def test_the_preferred_algorithms_reach_the_program():
    c = case("lstm")
    assert 'algorithms = "small_h"' in lowered(
        "cuda", lambda x: c.rnn(x, implementation="cudnn"), c.x
    )


def test_a_projection_must_narrow():
    c = case("lstm", proj=7)
    with pytest.raises(jaxrnn.UnsupportedError, match="below H = 7"):
        c.rnn(c.x, implementation="cudnn")


# What cudnnGetRNNTempSpaceSizes reports in cuDNN 9.19.
@pytest.mark.parametrize(
    "cell, steps, batch, sizes, dtype, reported",
    [
        ("lstm", 1000, 64, Sizes(3, 2, 8, 128, 128), "float32", 1_114_112_256),
        ("lstm", 1000, 64, Sizes(2, 2, 8, 128, 64), "float32", 917_504_256),
        ("lstm", 1000, 3, Sizes(2, 1, 129, 33, 33), "float16", 2_178_272),
        ("lstm", 60_000, 2000, Sizes(1, 1, 3, 512, 512), "float32", 1_228_800_000_256),
        ("gru", 1, 1, Sizes(2, 2, 1024, 127, 127), "float32", 13_472),
        ("tanh", 1000, 3, Sizes(2, 1, 129, 33, 33), "float32", 1_188_256),
    ],
)
def test_the_reserve_is_a_tight_bound(cell, steps, batch, sizes, dtype, reported):
    x = jax.ShapeDtypeStruct((steps, batch, sizes.input), dtype)
    assert reported <= Cudnn().reserve_bytes(CELLS[cell], sizes, x) <= reported + 4096
