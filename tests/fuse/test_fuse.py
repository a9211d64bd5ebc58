"""What `fuse` and `scan` take and give, where they look, and what they leave alone."""

import functools

import jax
import jax.numpy as jnp
import loops
import numpy as np
import pytest
from cases import assert_close
from jax import lax
from loops import check, model, step

import jaxrnn

ARGS = P, FIRST, X = loops.arguments()


def values(function):
    return function


def explained(function, *args):
    return jaxrnn.explain(jaxrnn.fuse(function), *args)


def test_it_runs_without_jit_and_passes_other_objects_through():
    marker = object()

    def function(label, count, *, arrays):
        return {"label": label, "marker": marker, "y": model(*arrays)[1][:count], "none": None}

    got = jaxrnn.fuse(function)("text", 2, arrays=ARGS)
    assert (got["label"], got["marker"], got["none"]) == ("text", marker, None)
    assert_close(got["y"], loops.by_hand(*ARGS)[1][:2])
    assert jaxrnn.fuse(function).__name__ == "function"


def test_an_eager_call_compiles_once():
    compilations = []

    def listen(event, *_, **__):
        compilations.extend([event] * ("backend_compile" in event))

    fused = jaxrnn.fuse(jax.jit(lambda *args: model(*args)))
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        fused(*ARGS)
        first = len(compilations)
        fused(*ARGS)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(compilations) == first > 0


def test_a_function_that_needs_concrete_values_still_works():
    def function(p, first, x):
        return model(p, first, x if jnp.sum(x * x) > 0 else -x)

    assert_close(jaxrnn.fuse(function)(*ARGS), loops.by_hand(*ARGS))


def test_a_functions_own_error_comes_through():
    with pytest.raises(KeyError, match="w"):
        jaxrnn.fuse(model)({}, FIRST, X)
    with pytest.raises(TypeError, match="function must be callable"):
        jaxrnn.fuse(3)


@pytest.mark.usefixtures("lenient_promotion")
def test_an_nnx_module_changes_as_it_would_unfused():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Noisy(nnx.Module):
        def __init__(self):
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return model(P, FIRST, self.dropout(x))[1]

    plain, ours = Noisy(), Noisy()
    assert [entry.implementation for entry in explained(ours, X)] == ["loop"]
    calls = (
        jaxrnn.fuse(ours),
        jaxrnn.fuse(ours.__call__),
        functools.partial(nnx.jit(jaxrnn.fuse(Noisy.__call__)), ours),
    )
    for call in calls:  # each draws a new mask
        assert_close(call(X), plain(X))


def test_scan_takes_no_inputs_and_any_options():
    def run(scan):
        return lambda p, h: scan(
            lambda h, _: (step(p, h, X[0]), None), h, length=70, reverse=True, unroll=3
        )

    assert_close(run(jaxrnn.scan)(P, FIRST), run(lax.scan)(P, FIRST))
    assert [e.implementation for e in jaxrnn.explain(run(jaxrnn.scan), P, FIRST)] == ["loop"]


def in_another_scan(p, first, x):
    def layer(x, scale):
        return x + model(p, first, x)[1][..., :4] * scale, None

    return lax.scan(layer, x, jnp.array([0.5, 2], x.dtype))[0]


@pytest.mark.parametrize(
    "function",
    [
        jax.jit(jax.checkpoint(model)),
        in_another_scan,
        lambda p, h, x: lax.cond(x[0, 0, 0] > 0, model, model, p, h, x),
    ],
    ids=["checkpoint", "scan", "cond"],
)
def test_it_finds_a_scan_at_any_depth(function):
    assert check(function, *ARGS)[0] >= 2


@jax.custom_vjp
def clipped_gradient(h):
    return h


clipped_gradient.defvjp(lambda h: (h, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


@jax.custom_jvp
def spike(v):
    return (v > 0).astype(v.dtype)


spike.defjvp(lambda v, t: (spike(*v), t[0] / (1 + jnp.abs(v[0])) ** 2))


@pytest.mark.parametrize(
    "rule", [clipped_gradient, spike, lax.stop_gradient, jax.checkpoint(jnp.sin)]
)
def test_a_steps_own_derivative_rules_hold(rule):
    def function(p, first, x):
        return lax.scan(lambda h, x: (step(p, h + rule(h), x),) * 2, first, x)

    assert check(function, *ARGS) == (3, False)


def test_what_the_kernel_lacks_runs_before_and_after_it():
    """A lookup, a key and a counter lead to the recurrence. A loss and a choice follow from it."""
    tokens = np.arange(18).reshape(6, 3) % 4

    def function(p, first, table):
        def body(carry, token):
            h, key, time, loss = carry
            key, own = jax.random.split(key)
            kept = jax.random.bernoulli(own, 0.7, h.shape)
            new = step(p, jnp.where(kept, h, 0), table[token])
            h = jnp.where((time < jnp.array([6, 2, 4]))[:, None], new, h)
            scores = jnp.take_along_axis(jax.nn.log_softmax(h), token[:, None], 1)
            return (h, key, time + 1, loss - scores.mean()), (jnp.sort(h), h.mean(0))

        (h, *_, loss), ys = lax.scan(body, (first, jax.random.key(0), 0, np.float32(0)), tokens)
        return h, loss, ys

    assert check(function, P, FIRST, X[:4, 0])[0] == 3


def test_padding_keeps_its_nans_to_itself():
    real = np.arange(6)[:, None] < np.array([6, 2, 4])

    def function(p, first, x):
        def body(h, now):
            h = jnp.where(now[1][:, None], step(p, h, now[0]), h)
            return h, h

        return lax.scan(body, first, (x, real))

    assert check(
        function, P, FIRST, np.where(real[..., None], X, np.float32("nan")), transform=values
    ) == (1, False)


def with_print(h):
    jax.debug.callback(lambda h: None, h)
    return h


OBSTACLES = {
    "sort": lambda h: jnp.sort(h),
    "cumsum": lambda h: jnp.cumsum(h, -1),
    "debug_callback": with_print,
    "uint32": lambda h: (h * 4).astype("uint32").astype(h.dtype),
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_a_scan_left_alone_names_the_operation_and_its_line(name):
    def function(p, first, x):
        return lax.scan(lambda h, x: (step(p, OBSTACLES[name](h), x),) * 2, first, x)

    (entry,) = explained(function, *ARGS)
    line = OBSTACLES[name].__code__.co_firstlineno + (name == "debug_callback")
    assert entry.implementation == "scan"
    assert name in entry.reason and f"test_fuse.py:{line}:" in entry.reason
    assert check(function, *ARGS, transform=values) == (0, True)


def test_rows_that_meet_in_the_recurrence_are_left_to_xla():
    def function(p, first, x):
        return lax.scan(lambda h, x: (step(p, h - h.mean(0, keepdims=True), x),) * 2, first, x)

    (entry,) = explained(function, *loops.arguments(batch=64, hidden=64))
    assert entry.implementation == "scan" and "reduce_sum" in entry.reason
    check(function, *ARGS)


def test_a_step_of_a_few_numbers_is_left_to_xla():
    (entry,) = explained(model, *loops.arguments(batch=1, inputs=2, hidden=2))
    assert entry.implementation == "scan" and "so small" in entry.reason


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (1, 3), (6, 0)])
def test_empty_and_single_steps(steps, batch):
    assert check(model, P, FIRST[:batch], X[:steps, :batch], transform=values)[0] == 0


def test_explain_lists_every_recurrence_in_order_and_runs_nothing():
    gru = jaxrnn.GRU.init(jax.random.key(0), 5, 4)
    network = jax.jit(lambda y: gru(y, time_major=True)[0])

    def function(p, first, x):
        jax.debug.callback(lambda _: pytest.fail("it ran"), x)
        x = network(jaxrnn.fuse(model)(p, first, x)[1])
        y = model(p, first, x)[1]
        return gru(y, implementation="reference")[0].sum() + network(y).sum()

    entries = jaxrnn.explain(function, *ARGS)
    assert [entry.implementation for entry in entries] == [
        "loop",
        "cpu",
        "scan",
        "reference",
        "cpu",
    ]
    assert "jaxrnn.fuse" in entries[2].reason
    assert "loops.py" in str(entries[0]) and "test_fuse.py" in str(entries[3])
    assert len(str(entries).splitlines()) == 5


def test_the_default_implementation_holds_in_fuse():
    fused = jax.jit(jaxrnn.fuse(model))
    with jaxrnn.default_implementation("reference"):
        assert loops.KERNEL not in fused.lower(*ARGS).as_text()
        assert explained(model, *ARGS)[0].implementation == "scan"
    assert loops.KERNEL in fused.lower(*ARGS).as_text()
