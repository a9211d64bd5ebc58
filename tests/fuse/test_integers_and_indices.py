"""Integers are exact in the general kernel, and an index means what it does in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import lowered
from jax import lax
from loops import check, gradient, noise, with_gradient

import jaxrnn

B, H, V = 5, 12, 7
pytestmark = pytest.mark.usefixtures("lenient_promotion", "on_the_kernel")


def values(function):
    return function


def edge_cases(dtype):
    kind = np.iinfo(dtype)
    wanted = [0, 1, -1, 2, -3, 7, 100, 2**24 + 1, -(2**24) - 1, kind.min, kind.max, kind.max - 1]
    return np.array([n for n in wanted if kind.min <= n <= kind.max], dtype)


def in_a_cycle(function, *arrays):
    """Returns the function's results from inside a recurrence, where XLA cannot take them over."""

    def step(carry, now):
        chosen = [jnp.where(carry > 1e30, x[::-1], x) for x in now]
        results = function(*chosen)
        return carry / 2 + sum(r.astype("float32") > 0 for r in results), results

    return lax.scan(step, jnp.zeros(arrays[0].shape[1:], "float32"), arrays)[1]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "int64"])
def test_integer_arithmetic_is_jaxs_to_the_bit(dtype):
    def function(a, b):
        results = [a + b, a - b, a * b, lax.div(a, b), lax.rem(a, b), a // b, a % b, -a, ~a, abs(a)]
        results += [a & b, a | b, a ^ b, a < b, a <= b, a > b, a >= b, a == b, a != b, jnp.sign(a)]
        results += [jnp.minimum(a, b), jnp.maximum(a, b), a + np.iinfo(dtype).max]
        results += [a.astype(other) for other in ("int8", "uint16", "int32", "float32", "bool")]
        return results + [jnp.broadcast_to(x, a.shape) for x in (a.max(), lax.reduce_sum(a, [0]))]

    pairs = [np.stack([x.ravel()] * 2) for x in np.meshgrid(edge_cases(dtype), edge_cases(dtype))]
    with jax.enable_x64(dtype == "int64"):
        fused = jax.jit(jaxrnn.fuse(lambda *arrays: in_a_cycle(function, *arrays)))
        assert "stablehlo.while" not in fused.lower(*pairs).as_text()
        jax.tree.map(np.testing.assert_array_equal, fused(*pairs), in_a_cycle(function, *pairs))


def test_a_float_becomes_an_integer_as_in_xla():
    def function(x):
        return [x.astype(dtype) for dtype in ("int8", "uint8", "int16", "int32")]

    sizes = np.array([0, 0.9, 1.5, 127.5, 128, 256, 4e4, 2**31 - 128, 2**31, 1e30, np.inf, np.nan])
    x = np.stack([sizes, -sizes]).astype("float32")
    fused = jax.jit(jaxrnn.fuse(lambda x: in_a_cycle(function, x)))
    assert "stablehlo.while" not in fused.lower(x).as_text()
    jax.tree.map(np.testing.assert_array_equal, fused(x), in_a_cycle(function, x))


def test_argmax_takes_the_first_of_equal_numbers_and_the_first_nan():
    def run(xs):
        def step(token, x):
            x = jnp.where(token[:, None] < 0, 0, x)
            return x.argmax(-1).astype("int32"), (x.argmax(-1), x.argmin(-1))

        return lax.scan(step, jnp.zeros(B, "int32"), xs)[1]

    xs = np.random.default_rng(0).integers(3, size=(4, B, 21)).astype("float32")
    xs[1, :, 9::4], xs[2], xs[3, :, -1] = np.nan, -np.inf, np.inf
    with jax.enable_x64(False):
        assert "stablehlo.while" not in lowered("cpu", jaxrnn.fuse(run), xs)
        np.testing.assert_array_equal(jaxrnn.fuse(run)(xs), (xs.argmax(-1), xs.argmin(-1)))


INDEXING = {
    "table[i]": lambda h, i, table: h + table[i],
    "take, which fills": lambda h, i, table: h + jnp.nan_to_num(jnp.take(table, i, 0), nan=3),
    "take, which clips": lambda h, i, table: h + jnp.take(table, i, 0, mode="clip"),
    "two indices": lambda h, i, table: h * table[i, i - 2][:, None],
    "a window": lambda h, i, table: h + lax.dynamic_slice(table, (i[0], 0), (B, H)),
    "a row's own": lambda h, i, table: h + h[jnp.arange(B), i][:, None],
    "along an axis": lambda h, i, _: h + jnp.nan_to_num(jnp.take_along_axis(h, i[:, None], 1)),
    "set": lambda h, i, table: h.at[jnp.arange(B), i].set(h[:, 0] * table[0, 0]),
    "add": lambda h, i, table: jax.vmap(lambda h, i: h.at[i].add(h[1] * table[0, 1]))(h, i),
    "set a fixed part": lambda h, i, table: h.at[:, 2:5].set(table[i][:, :3]).at[:, 7].add(1.0),
    "update a slice": lambda h, i, t: jax.vmap(
        lambda h, i: lax.dynamic_update_slice(h, h[:3] * t[0, :3], [i])
    )(h, i),
}


@pytest.mark.parametrize("name", INDEXING)
def test_a_computed_index_may_be_out_of_range(name):
    offsets = np.random.default_rng(1).integers(-2 * H, H, size=(6, B)).astype("int32")
    offsets[2, :3] = 2**31 - 100, -(2**31), 2**24 + 1

    def run(u, table, h, xs):
        def step(h, now):
            i = h.argmax(-1).astype("int32") + now[1]
            h = jnp.tanh(INDEXING[name](h, i, table) @ u + now[0])
            return h, h

        return lax.scan(step, h, (xs, offsets))

    with jax.enable_x64(False):
        arrays = noise(H, H) / 2, noise(V, H), noise(B, H), noise(6, B, H)
        assert check(run, *arrays, transform=with_gradient)[1] is False


def test_a_decoder_draws_the_same_tokens_and_its_tables_gradient_is_one_sum():
    def decode(p, h, key):
        def step(carry, _):
            key, now = jax.random.split(carry[2])
            h = jnp.tanh(carry[0] @ p["u"] + p["table"][carry[1]])
            token = jax.random.categorical(now, h @ p["out"])
            return (h, token, key), (token, h)

        return lax.scan(step, (h, jnp.zeros(B, "int32"), key), length=300)[1]

    with jax.enable_x64(False):
        p = {"u": noise(H, H) / 2, "table": jnp.asarray(noise(V, H)), "out": noise(H, V)}
        arguments = noise(B, H), jax.random.key(0)
        tokens = jaxrnn.fuse(decode)(p, *arguments)[0]
        np.testing.assert_array_equal(tokens, decode(p, *arguments)[0])
        assert len(np.unique(tokens)) == V

        def states(p):
            return decode(p, *arguments)[1]

        assert check(states, p, transform=gradient, tolerance=1e-4)[0] == 2
        assert f"<300x{V}x{H}x" not in lowered("cpu", jaxrnn.fuse(gradient(states)), p)
