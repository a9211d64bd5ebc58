"""Standard cells as their users write them."""

import functools
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.nn import sigmoid

import jaxrnn
from jaxrnn._ops.loop import graph
from jaxrnn._ops.loop.body import Loop


class Sizes(NamedTuple):
    T: int = 5
    B: int = 3
    I: int = 2  # noqa: E741
    H: int = 4


UNEQUAL = Sizes()
SQUARE = Sizes(5, 4, 4, 4)  # where no shape gives away an axis taken for another
# For each name: what it should be recognised as, and a function from sizes that runs it.
SPELLINGS = {}


def spelling(expected):
    def register(run):
        SPELLINGS[run.__name__] = expected, run
        return run

    return register


def blank(*shape, dtype="float32"):
    """Within a trace, an array of which the loop can know nothing."""
    return lax.optimization_barrier(jnp.zeros(shape, dtype))


def loop_of(run, *arguments):
    lenient = jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow")
    with lenient[0], lenient[1], jax.enable_x64(False):
        ops = graph.inlined(graph.read(jax.make_jaxpr(lambda: run(*arguments))())).ops
    return Loop.of_scan(next(op for op in ops if op.name == "scan").params)


@functools.cache
def spelt(name, sizes=UNEQUAL):
    return loop_of(SPELLINGS[name][1], sizes)


def lstm(s, inputs=None, activation=sigmoid, rows=()):
    """A step from `((h, c), x)` to `(h, c)`, with its gates in an order of its own."""
    w, u, b = blank(inputs or s.I, 4 * s.H), blank(s.H, 4 * s.H), blank(*rows, 4 * s.H)

    def step(state, x):
        g, o, f, i = jnp.split(state[0] @ u + x @ w + b, 4, -1)
        c = jnp.tanh(g) * activation(i) + state[1] * activation(f + 1)
        return jnp.tanh(c) * activation(o), c

    return step


def gru(s, mix=lambda z, h, n: (1 - z) * n + z * h, precision=None):
    w, u, b, d = blank(s.I, 3 * s.H), blank(s.H, 3 * s.H), blank(3 * s.H), blank(s.H)

    def step(h, x):
        x_r, x_z, x_n = jnp.split(jnp.dot(x, w, precision=precision) + b, 3, -1)
        from_h = jnp.dot(h, u, precision=precision)
        r, z = sigmoid(x_r + from_h[..., : s.H]), sigmoid(x_z + from_h[..., s.H : 2 * s.H])
        return mix(z, h, jnp.tanh(x_n + r * (from_h[..., 2 * s.H :] + d)))

    return step


def pair(s):
    return blank(s.B, s.H), blank(s.B, s.H)


def sequence(s):
    return blank(s.T, s.B, s.I)


def flags(s):
    return blank(s.T, s.B, dtype=bool)


def unroll(step, first, xs, output=lambda state: jax.tree.leaves(state)[0], **options):
    return lax.scan(lambda *both: (new := step(*both), output(new)), first, xs, **options)


def where(flag, chosen, other):
    return jax.tree.map(lambda a, b: jnp.where(flag[:, None], a, b), chosen, other)


def zeros(state):
    return jax.tree.map(jnp.zeros_like, state)


@spelling("LSTM")
def plain_lstm(s):
    return unroll(lstm(s), pair(s), sequence(s))


@spelling("LSTM")
def backwards_with_both_states(s):
    return unroll(lstm(s), pair(s), sequence(s), lambda state: state, reverse=True)


@spelling("LSTM")
def sigmoid_by_exp(s):
    return unroll(lstm(s, activation=lambda z: 1 / (1 + jnp.exp(-z))), pair(s), sequence(s))


@spelling("LSTM")
def sigmoid_by_tanh(s):
    return unroll(lstm(s, activation=lambda z: (jnp.tanh(z / 2) + 1) / 2), pair(s), sequence(s))


@spelling("LSTM")
def a_constant_for_each_row(s):
    return unroll(lstm(s, rows=(s.B,)), pair(s), sequence(s), lambda state: None)


@spelling("LSTM")
def projected_beforehand(s):
    u = blank(s.H, 4, s.H)

    def step(state, from_x):
        z = from_x.reshape(s.B, 4, s.H) + jnp.einsum("bh,hgk->bgk", state[0], u)
        gates = sigmoid(z[:, :3])
        c = gates[:, 1] * state[1] + gates[:, 0] * jnp.tanh(z[:, 3])
        return gates[:, 2] * jnp.tanh(c), c

    return unroll(step, pair(s), blank(s.T, s.B, 4 * s.H))


@spelling("LSTM")
def embedded_and_read_out(s):
    table, out, step = blank(5, s.I), blank(s.H, 5), lstm(s)

    def body(carry, token):
        state, t, loss, _ = carry
        h, c = step(state, table[token])
        logits = jax.nn.log_softmax(h @ out)
        return ((h, c), t + 1, loss - logits[:, 0].sum(), logits), (logits * t, state[0])

    first = pair(s), 0, blank(), blank(s.B, 5)
    return lax.scan(body, first, blank(s.T, s.B, dtype="int32"))


@spelling("LSTM")
def lengths_by_a_counter(s):
    step, lengths = lstm(s), blank(s.B, dtype="int32") + 3

    def body(carry, x):
        t, old = carry
        new = step(old, x)
        kept = jax.tree.map(lambda n, o: jnp.where((t < lengths)[:, None], n, o), new, old)
        return (t + 1, kept), new[0] * (t < lengths)[:, None]

    return lax.scan(body, (0, pair(s)), sequence(s))


@spelling("LSTM")
def reset_and_masked(s):
    step = lstm(s)

    def body(state, now):
        x, done, real = now
        state = where(done, zeros(state), state)
        return where(real, step(state, x), state)

    return unroll(body, pair(s), (sequence(s), flags(s), flags(s)), lambda state: state)


def _cleared_afterwards(s, reverse):
    step = lstm(s)

    def body(state, now):
        new = step(state, now[0])
        return where(now[1], zeros(new), new), (new[0], state[1])

    return lax.scan(body, pair(s), (sequence(s), flags(s)), reverse=reverse)


@spelling("LSTM")
def cleared_afterwards(s):
    return _cleared_afterwards(s, reverse=False)


@spelling("LSTM")
def cleared_afterwards_backwards(s):
    return _cleared_afterwards(s, reverse=True)


@spelling("2 stacked LSTMs")
def stacked_with_a_skip_connection(s):
    lower, upper = lstm(s), lstm(s, s.H)

    def body(states, x):
        a = lower(states[0], x)
        b = upper(states[1], jax.nn.gelu(a[0]))
        return (a, b), a[0] + b[0]

    return lax.scan(body, (pair(s), pair(s)), sequence(s))


@spelling("GRU")
def plain_gru(s):
    return unroll(gru(s, precision="highest"), blank(s.B, s.H), sequence(s))


@spelling("GRU")
def update_as_a_difference(s):
    return unroll(gru(s, lambda z, h, n: n + z * (h - n)), blank(s.B, s.H), sequence(s))


@spelling("SimpleRNN")
def offsets_in_order(s):
    u, mean, bias = blank(s.H, s.H), blank(s.H), blank(s.H)
    xs = blank(s.T, s.B, s.H)
    return unroll(lambda h, x: jnp.tanh(h @ u + (x - mean) + bias + 1), blank(s.B, s.H), xs)


@spelling("GRU")
def pooled_and_averaged(s):
    step = gru(s)

    def body(carry, x):
        h = step(carry[0], x)
        return (h, jnp.maximum(carry[1], h), 0.9 * carry[2] + 0.1 * h), lax.top_k(h, 1)[0]

    return lax.scan(body, (blank(s.B, s.H), *pair(s)), sequence(s))


@spelling("LSTM")
def our_own_cell(s):
    w, u, b = blank(s.I, 4 * s.H), blank(s.H, 4 * s.H), blank(4 * s.H)

    def step(state, x):
        return jaxrnn.cells.lstm(x @ w + state[0] @ u + b, state[1])

    return unroll(step, pair(s), sequence(s))


@spelling("GRU")
def our_own_step(s):
    shapes = jax.eval_shape(lambda: jaxrnn.GRU.init(jax.random.key(0), s.I, s.H))
    network = jax.tree.map(lambda a: blank(*a.shape), shapes)

    def step(h, now):
        return network.step(now[0], h, resets=now[1])[::-1]

    return lax.scan(step, blank(1, s.B, s.H), (sequence(s), flags(s)))


@spelling("GRU")
def reset_by_multiplying_backwards(s):
    step = gru(s)

    def body(h, now):
        return step(h * (1 - now[1])[:, None], now[0])

    return unroll(body, blank(s.B, s.H), (sequence(s), flags(s)), reverse=True)


@spelling("GRU")
def masked_by_multiplying(s):
    step = gru(s)

    def body(h, now):
        real = now[1][:, None].astype(h.dtype)
        return real * step(h, now[0]) + (1 - real) * h

    return unroll(body, blank(s.B, s.H), (sequence(s), flags(s)))


@spelling("GRU")
def two_batch_axes(s):
    return unroll(gru(s), blank(2, s.B, s.H), blank(s.T, 2, s.B, s.I))


@spelling("SimpleRNN")
def column_vectors(s):
    w, u, b = blank(s.H, s.I), blank(s.H, s.H), blank(s.H, 1)
    xs = blank(s.T, s.I, s.B)
    return unroll(lambda h, x: jnp.tanh(w @ x + u @ h + b), blank(s.H, s.B), xs)


@spelling("SimpleRNN")
def no_input(s):
    u = blank(s.H, s.H)
    return unroll(lambda h, _: jnp.tanh(h @ u), blank(s.B, s.H), None, length=s.T)


@spelling("SimpleRNN")
def joined_with_a_context(s):
    w, context = blank(s.I + s.H + 1, s.H), blank(s.B, 1)

    def step(h, x):
        return jax.nn.relu(jnp.concatenate([x, h, context], 1) @ w)

    return unroll(step, blank(s.B, s.H), sequence(s))


@spelling("SimpleRNN")
def relu_under_vmap(s):
    w, u, out = blank(s.H, s.I), blank(s.H, s.H), blank(2, s.H)

    def one(h, xs):
        return unroll(lambda h, x: jax.nn.relu(w @ x + u @ h), h, xs, lambda h: out @ h)

    return jax.vmap(one)(blank(s.B, s.H), blank(s.B, s.T, s.I))


def _linen(s, cell, **options):
    import flax.linen as nn

    rnn, x = nn.RNN(getattr(nn, cell)(s.H)), blank(s.B, s.T, s.I)
    shapes = jax.eval_shape(rnn.init, jax.random.key(0), x)
    return rnn.apply(jax.tree.map(lambda a: blank(*a.shape), shapes), x, **options)


@spelling("LSTM")
def linen_with_lengths(s):
    lengths = blank(s.B, dtype="int32")
    return _linen(s, "OptimizedLSTMCell", seq_lengths=lengths, return_carry=True, reverse=True)


@spelling("GRU")
def linen_gru(s):
    return _linen(s, "GRUCell")


@spelling("SimpleRNN")
def linen_simple(s):
    return _linen(s, "SimpleCell")


@spelling("LSTM")
def nnx_lstm(s):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it lags behind the newest JAX
    rnn = nnx.RNN(nnx.LSTMCell(s.I, s.H, rngs=nnx.Rngs(0)))
    return rnn(blank(s.B, s.T, s.I))


@spelling("GRU")
def purejaxrl(s):
    import flax.linen as nn

    class Policy(nn.Module):
        @functools.partial(nn.scan, variable_broadcast="params", split_rngs={"params": False})
        @nn.compact
        def __call__(self, h, now):
            fresh = nn.GRUCell(s.H, parent=None).initialize_carry(jax.random.key(0), h.shape)
            return nn.GRUCell(s.H)(jnp.where(now[1][:, None], fresh, h), now[0])

    arguments = blank(s.B, s.H), (sequence(s), flags(s))
    shapes = jax.eval_shape(Policy().init, jax.random.key(0), *arguments)
    return Policy().apply(jax.tree.map(lambda a: blank(*a.shape), shapes), *arguments)


@spelling("SimpleRNN and LSTM")
def haiku_deep_with_resets(s):
    import haiku as hk

    @hk.transform
    def model(inputs):
        core = hk.ResetCore(hk.DeepRNN([hk.VanillaRNN(s.H), jax.nn.relu, hk.LSTM(s.H)]))
        return hk.dynamic_unroll(core, inputs, core.initial_state(s.B))

    inputs = sequence(s), flags(s)
    shapes = jax.eval_shape(model.init, jax.random.key(0), inputs)
    return model.apply(jax.tree.map(lambda a: blank(*a.shape), shapes), None, inputs)


def _keras(s, make, is_masked=True):
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras

    if keras.backend.backend() != "jax":
        pytest.skip("Keras is not on JAX in this process: run tests/fuse alone")

    with jax.ensure_compile_time_eval(), keras.StatelessScope(initialize_variables=False):
        layer = make(keras.layers)
        layer.build((s.B, s.T, s.I))
    groups = layer.trainable_variables, layer.non_trainable_variables
    values = ([blank(*v.shape, dtype=v.dtype) for v in group] for group in groups)
    mask = flags(s).T if is_masked else None
    return layer.stateless_call(*values, blank(s.B, s.T, s.I), mask=mask)[0]


@spelling("LSTM")
def keras_lstm(s):
    return _keras(s, lambda k: k.LSTM(s.H), is_masked=False)


@spelling("GRU")
def keras_gru(s):
    return _keras(s, lambda k: k.GRU(s.H), is_masked=False)


@spelling("LSTM")
def keras_repeating_backwards(s):
    return _keras(s, lambda k: k.LSTM(s.H, return_sequences=True, go_backwards=True))


@spelling("GRU")
def keras_with_zeros(s):
    return _keras(s, lambda k: k.GRU(s.H, return_sequences=True, zero_output_for_mask=True))


@spelling("GRU and SimpleRNN")
def keras_stacked(s):
    def make(k):
        cells = [k.GRUCell(s.H), k.SimpleRNNCell(s.H, activation="relu")]
        return k.RNN(cells, return_sequences=True, zero_output_for_mask=True)

    return _keras(s, make)


def _equinox(s, kind):
    import equinox as eqx

    shapes = eqx.filter_eval_shape(getattr(eqx.nn, kind), s.I, s.H, key=jax.random.key(0))

    def run(cell, xs):
        first = blank(s.H) if kind == "GRUCell" else (blank(s.H), blank(s.H))
        return unroll(lambda state, x: cell(x, state), first, xs)

    return run, jax.tree.map(lambda a: blank(*a.shape), shapes)


@spelling("LSTM")
def equinox_one_sequence(s):
    run, cell = _equinox(s, "LSTMCell")
    return run(cell, blank(s.T, s.I))


@spelling("GRU")
def equinox_under_vmap(s):
    run, cell = _equinox(s, "GRUCell")
    return jax.vmap(run, (None, 0))(cell, blank(s.B, s.T, s.I))


@spelling("GRU")
def equinox_with_vmap_in_the_step(s):
    _, cell = _equinox(s, "GRUCell")
    return unroll(lambda h, x: jax.vmap(cell)(x, h), blank(s.B, s.H), sequence(s))
