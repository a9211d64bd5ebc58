"""The custom calls themselves: bad buffers, failures in the library, and what a card refuses."""

import concurrent.futures
import functools
import itertools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import assert_close, case, cast
from cudnn_double import (
    BACKWARD,
    BFLOAT16,
    FORWARD,
    HALF,
    PERSIST_STATIC,
    SMALL_H,
    STANDARD,
    TENSOR_OP_MATH,
    Double,
)

CASE = case("lstm")
LAYOUT = "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"
NONE, RAGGED, FULL = (np.array(values, np.int32) for values in ([], [2, 0, 5], [5, 5, 5]))
# XLA raises either, depending on the error's code and on whether the call ran asynchronously.
ERRORS = jax.errors.JaxRuntimeError, ValueError


def buffers(target, dtype="float32"):
    """The operands and results of a valid call."""
    w = np.concatenate([CASE.weights[name].ravel() for name in LAYOUT])
    w, x, (h, c), y = cast((w, CASE.x.swapaxes(0, 1), CASE.state, np.ones((5, 3, 7))), dtype)
    reserve = np.zeros(8192, np.uint8)
    operands = {"w": w, "x": x, "h0": h, "c0": c, "lengths": NONE}
    if target == FORWARD:
        return operands, {"y": y, "h": h, "c": c, "reserve": reserve}
    operands |= {"y": y, "reserve": reserve, "dy": y, "dh": h, "dc": c}
    return operands, {"dw": w, "dx": x, "dh0": h, "dc0": c, "spent_reserve": reserve}


def ffi(target, dtype="float32", aliased=True, **changes):
    """Calls a target with valid buffers and attributes, apart from the changes."""
    attributes = {"cell": "lstm", "algorithms": "", "allow_tf32": True, "known_lengths": NONE}
    operands, results, attributes = (
        {name: changes.get(name, value) for name, value in group.items()}
        for group in (*buffers(target, dtype), attributes)
    )
    types = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in results.values()]
    aliases = {6: 4} if target == BACKWARD and aliased else {}
    call = jax.ffi.ffi_call(target, types, input_output_aliases=aliases)
    return dict(zip(results, call(*operands.values(), **attributes), strict=True))


@functools.partial(jax.jit, static_argnames=("algorithms", "dtype"))
def both_calls(lengths, algorithms="", dtype="float32"):
    options = {"lengths": lengths, "algorithms": algorithms, "dtype": dtype}
    out = ffi(FORWARD, **options)
    gradients = ffi(BACKWARD, y=out["y"], reserve=out["reserve"], **options)
    return [out[name] for name in "yhc"] + [gradients[name] for name in ("dw", "dx", "dh0", "dc0")]


def train(*args, **options):
    return jax.block_until_ready(both_calls(*args, **options))


@functools.cache
def expected():
    def run(w, x, h, c):
        parts = oracle.np.split(w, np.cumsum([CASE.weights[name].size for name in LAYOUT[:-1]]))
        named = {k: v.reshape(CASE.weights[k].shape) for k, v in zip(LAYOUT, parts, strict=True)}
        y, (h, c) = oracle.run("lstm", named, x.swapaxes(0, 1), (h, c))
        return y.swapaxes(0, 1), h, c

    names = "w", "x", "h0", "c0", "dy", "dh", "dc"
    arrays = [buffers(BACKWARD, "float64")[0][name] for name in names]
    outputs, gradients = oracle.with_gradients(run, arrays[:4], arrays[4:])
    return *outputs, *gradients


def floats(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    "target, name, value",
    [
        (FORWARD, "w", floats(10)),
        (FORWARD, "x", floats(5, 3)),
        (FORWARD, "x", floats(0, 3, 4)),
        (FORWARD, "x", np.zeros((5, 3, 4), np.int32)),
        (FORWARD, "h0", floats(1, 2, 7)),
        (FORWARD, "h0", floats(1, 3, 8)),
        (FORWARD, "c0", floats(1, 3, 0)),
        (FORWARD, "c0", np.zeros((1, 3, 7), np.float16)),
        (FORWARD, "lengths", FULL[:2]),
        (FORWARD, "lengths", FULL.astype(np.int64)),
        (FORWARD, "lengths", FULL + 1),
        (FORWARD, "y", floats(4, 3, 7)),
        (FORWARD, "h", floats(1, 3, 6)),
        (FORWARD, "c", floats(3, 7)),
        (FORWARD, "reserve", floats(9)),
        (FORWARD, "cell", "elman"),
        (FORWARD, "algorithms", "fastest"),
        (BACKWARD, "y", floats(5, 3, 6)),
        (BACKWARD, "dy", floats(5, 2, 7)),
        (BACKWARD, "dh", floats(2, 3, 7)),
        (BACKWARD, "dc", floats(0)),
        (BACKWARD, "dw", floats(3)),
        (BACKWARD, "dx", floats(5, 3, 3)),
        (BACKWARD, "dh0", floats(1, 3, 1)),
        (BACKWARD, "dc0", floats(1, 1, 7)),
    ],
)
def test_a_wrong_buffer_is_named(target, name, value, double):
    with pytest.raises(ERRORS, match=f"jaxrnn: {name} must"):
        jax.block_until_ready(ffi(target, **{name: value}))
    assert double["cudnnRNNForward"] == double["cudnnRNNBackwardData_v8"] == 0


@pytest.mark.parametrize(
    "target, changes, message",
    [
        (FORWARD, {"known_lengths": FULL[:2]}, "lengths must have B = 3 entries"),
        (FORWARD, {"known_lengths": -FULL}, r"lengths must lie in 0\.\.5"),
        (FORWARD, {"known_lengths": FULL, "lengths": FULL}, "known_lengths must be empty"),
        (FORWARD, {"x": floats(65_536, 3, 4), "y": floats(65_536, 3, 7)}, "NOT_SUPPORTED"),
        (BACKWARD, {"aliased": False}, "must be aliased"),
    ],
)
def test_a_wrong_call_is_refused(target, changes, message, double):
    with pytest.raises(ERRORS, match=message):
        jax.block_until_ready(ffi(target, **changes))


@pytest.mark.parametrize(
    "dtype, code, tolerance", [("float16", HALF, 5e-3), ("bfloat16", BFLOAT16, 4e-2)]
)
def test_16_bit_buffers(dtype, code, tolerance, double):
    assert_close(train(NONE, dtype=dtype), expected(), tolerance)
    assert (double["backward type"], double["backward math"]) == (code, TENSOR_OP_MATH)


@pytest.mark.parametrize("extra_reserve_bytes", [0, 1 << 20])
def test_every_failure_is_reported_and_leaks_nothing(extra_reserve_bytes, double):
    def attempt(failing_call):
        double.reset()
        double["fail_at_call"], double["extra_reserve_bytes"] = failing_call, extra_reserve_bytes
        return train(FULL)

    attempt(0)
    calls = double["calls"]
    assert calls > 40
    for failing_call in range(1, calls + 1):
        handles = double["live handles"]
        with pytest.raises(ERRORS, match=r"jaxrnn: (cu\w+ failed.*injected|out of memory)"):
            attempt(failing_call)
        assert double["live descriptors"] == double["live allocations"] == 0
        assert_close(train(FULL), expected())
        assert double["live handles"] == handles + 1  # it went back to the pool


@pytest.mark.parametrize(
    "refusals, algorithm",
    [
        ([], PERSIST_STATIC),
        ([f"forward {PERSIST_STATIC}"], SMALL_H),
        ([f"backward {PERSIST_STATIC}", f"forward {SMALL_H}"], STANDARD),
        ([f"weights {PERSIST_STATIC}", f"backward {SMALL_H}"], STANDARD),
    ],
)
def test_both_calls_use_the_first_algorithm_that_the_card_runs(refusals, algorithm, double):
    for refusal in refusals:
        double[f"refuse {refusal}"] = 1
    got, counts = double.counting(
        lambda: train(FULL, "persist_static small_h"), "cudnnRNNForward", "cudnnGetRNNWeightParams"
    )
    assert_close(got, expected())
    assert double["forward algorithm"] == double["backward algorithm"] == algorithm
    assert counts == [1, 0]  # neither the trial nor the check of the layout is repeated


def test_ragged_rows_use_the_standard_algorithm(double):
    for lengths, algorithm in [(FULL, PERSIST_STATIC), (RAGGED, STANDARD), (FULL, PERSIST_STATIC)]:
        train(lengths, "persist_static small_h")
        assert double["forward algorithm"] == double["backward algorithm"] == algorithm


def test_a_lack_of_memory_does_not_rule_an_algorithm_out(double):
    double["fail allocate"] = 1
    with pytest.raises(ERRORS, match="out of memory"):
        train(FULL, "persist_static small_h")
    double["fail allocate"] = 0
    train(FULL, "persist_static small_h")
    assert double["forward algorithm"] == PERSIST_STATIC


def test_a_reserve_that_cudnn_has_outgrown_is_computed_again(double):
    double["extra_reserve_bytes"] = 1 << 20
    assert_close(train(FULL), expected())
    assert double["cudnnRNNForward"] == 2


@pytest.mark.parametrize("change", ["extra_weight_bytes", "shift_matrices", "shift_biases"])
def test_another_weight_layout_is_refused(change, double):
    double[change] = 4
    with pytest.raises(ERRORS, match="unknown weight layout"):
        train(FULL, "persist_static small_h")
    assert double["cudnnRNNForward"] == 0


def test_the_double_loses_an_empty_row_and_a_spent_reserve(double):
    """The repairs would pass their tests without these quirks, and prove nothing."""
    out = ffi(FORWARD, lengths=RAGGED)
    assert not np.asarray(out["h"])[0, 1].any()
    first = ffi(BACKWARD, lengths=RAGGED, y=out["y"], reserve=out["reserve"])
    second = ffi(BACKWARD, lengths=RAGGED, y=out["y"], reserve=first["spent_reserve"])
    assert not np.asarray(first["dh0"])[0, 1].any()
    assert jnp.abs(first["dx"] - second["dx"]).max() > 1e-2


def test_handles_are_pooled_by_device_and_stream(double):
    first = double["device"]
    for _, device, stream in itertools.product(range(2), (first, -first), (0, 1)):
        double["device"], double["stream"] = device, stream
        train(FULL)
    assert double["cudnnCreate"] == 4


def test_threads(double):
    want = expected()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for got in pool.map(lambda _: train(FULL, "persist_static small_h"), range(24)):
            assert_close(got, want)
    assert 1 <= double["cudnnCreate"] <= 4


@pytest.mark.parametrize(
    "setting, value, message",
    [
        ("no libcuda.so.1", 1, "libcuda.so.1 did not load"),
        ("no libcudnn.so.9", 1, "libcudnn.so.9 did not load"),
        ("version", 8907, "the installed version is 8907"),
    ],
)
def test_a_missing_or_old_library_is_explained(setting, value, message, double_path, tmp_path):
    fresh = Double(shutil.copy(double_path, tmp_path))
    assert fresh.library.fake_handler(FORWARD.encode())
    assert fresh["dlopen"] == 0
    fresh[setting] = value
    assert "cuDNN 9" in fresh.fault()
    assert message in fresh.fault()
    fresh[setting] = 0
    assert fresh.fault() == ""
