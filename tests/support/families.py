"""Families of random steps, each around one kind of operation or one shape of state.

A family is a function of a `Step`. It asks the step for its states, inputs and parameters, and
returns the new states, in the order in which it asked for them, and the outputs. Each call replays
the same choices. Every float state is bounded and forgets, or rounding would grow without limit.
`family_bodies.py` runs them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from bodies import SMOOTH
from jax import lax

_FEW_ROWS = [(), (1,), (3,), (5,), (9,), (2, 3)]
_MANY_ROWS = [(64,), (100,), (127,), (256,), (331,), (509,), (7, 19)]


def _squash(s, a):
    return s.pick(jnp.tanh, lax.erf, jax.nn.soft_sign, lambda a: a * lax.rsqrt(1 + a * a))(a)


def _dense(s, a, width):
    return a @ s.parameter(a.shape[-1], width, scale=0.7 / a.shape[-1] ** 0.5)


def _cell(s, h, *terms):
    """Returns the next value of `h`, from itself, an input, and terms of any width."""
    width = h.shape[-1]
    total = _dense(s, h, width) * 0.5 + s.input(*h.shape) + s.parameter(width)
    for term in terms:
        total += _dense(s, term.astype(h.dtype), width) * 0.5
    return _squash(s, total)


def _hidden(s, rows=_FEW_ROWS):
    return s.state(*s.pick(*rows), s.pick(3, 4, 8, 18, 70))


def _index(s, h, size):
    """Returns an index for each row. It depends on the state, and is often out of range."""
    kind = s.pick("inside", "outside", "outside", "extreme", "narrow", "unsigned")
    if kind == "inside":
        return s.argmax(_dense(s, h, size))
    if kind == "unsigned":
        return (s.argmax(_dense(s, h, size + 2))).astype("uint8")
    index = (s.argmax(_dense(s, h, 2 * size + 4)) - size - 2).astype("int32")
    if kind == "extreme":
        far = s.pick(2**31 - 1, -(2**31), 2**24 + 1, 2**30)
        return jnp.where(index % 3 == 0, far, index)
    return index.astype("int8") if kind == "narrow" else index


def sampling(s):
    """`argmax`, `argmin`, `one_hot` and `categorical`, with a key that is carried or scanned."""
    h, classes = _hidden(s), s.pick(2, 3, 5, 17, 33)
    rows, groups = h.shape[:-1], s.pick((), (), (3,))
    last = s.integer_state(*rows, *groups, low=0, high=classes)
    is_carried = s.pick(True, False)
    kept, key = jax.random.split(s.key_state()) if is_carried else (None, s.key_input())
    h = _cell(s, h, jax.nn.one_hot(last, classes, dtype=h.dtype).reshape(*rows, -1))
    logits = 3 * _dense(s, h, last.size // h[..., 0].size * classes).reshape(*last.shape, classes)
    match s.pick("categorical", "categorical", "categorical", "argmax", "argmin", "tied", "axis"):
        case "categorical":
            choice = s.categorical(key, logits)
        case "argmax":
            choice = s.argmax(logits)
        case "argmin":
            s.decides_between(-logits)
            choice = jnp.argmin(logits, -1)
        case "tied":  # exactly, so the first must win
            choice = s.pick(jnp.argmax, jnp.argmin)(s.is_positive(logits).astype(h.dtype), -1)
        case "axis":
            s.decides_between(logits)
            choice = jnp.argmax(jnp.moveaxis(logits, -1, 0), 0)
    drawn, probs = jax.nn.one_hot(choice, classes, dtype=h.dtype), jax.nn.softmax(logits)
    if s.pick(True, False):  # a straight-through gradient
        h = _cell(s, h, (drawn + probs - lax.stop_gradient(probs)).reshape(*rows, -1))
    match s.pick("quiet", "quiet", "noise", "dropout"):
        case "noise":
            h += 0.1 * jax.random.normal(jax.random.fold_in(key, 1), h.shape, h.dtype)
        case "dropout":
            # Not a product, which XLA would itself turn into a `where` that drops a NaN.
            h = jnp.where(jax.random.bernoulli(jax.random.fold_in(key, 1), 0.8, h.shape), h, 0)
    outputs = [h, choice, jnp.sum(drawn * jnp.log(probs), -1)]
    return [h, choice.astype(last.dtype), *[kept] * is_carried], outputs


def integers(s):
    """Integer states, inputs and outputs, which overflow and need all of their digits."""
    h, dtype = _hidden(s), s.pick("int32", "int32", "int32", "uint32", "int8", "uint8", "int16")
    shape, limits = s.pick(h.shape, (*h.shape[:-1], 1)), np.iinfo(dtype)
    low, high = s.pick((limits.min, limits.max), (limits.min, limits.max), (0, 9))
    n = s.integer_state(*shape, low=low, high=high, dtype=dtype)
    given = s.integer_input(*shape, low=low, high=high, dtype=dtype)
    a = _dense(s, h, shape[-1])
    fired = s.is_positive(a)
    large = np.array(min(limits.max, 1_103_515_245), dtype)
    operations = [
        lambda n: n + given,
        lambda n: n - given,
        lambda n: n * given + 1,
        lambda n: n * large + 13,
        lambda n: n % 7 + given,
        lambda n: n // 3 + given,
        lambda n: n // (given % 5 + 1) + n % (given % 3 + 1),
        lambda n: lax.div(n, given % 3) + lax.rem(n, given % 2),  # by zero, at times
        lambda n: jnp.maximum(n, given) - jnp.minimum(n, 3),
        lambda n: jnp.where(n < given, n + 1, given),
        lambda n: jnp.where(fired, 5, jnp.maximum(n, 1) - 1),  # a refractory period
        lambda n: jnp.abs(n) - jnp.sign(n),
        lambda n: (n ^ given) + (n >> 2) + (given & 5),
        lambda n: n + n.sum(-1, keepdims=True, dtype=dtype),
        lambda n: n.astype(s.pick("int8", "uint8", "int32")).astype(dtype) + given,
        lambda n: n + s.truncated(a * 4, s.pick("int32", "int8", "uint8")).astype(dtype),
        lambda n: n + s.truncated(jnp.where(fired, 1e12, -1e12).astype(h.dtype), dtype),
    ]
    for _ in range(s.pick(1, 2, 3)):
        n = s.pick(*operations)(n)
    n += fired.astype(dtype)  # so that the integers lie on the state's cycle
    seen = s.pick(
        lambda: (n % 5).astype(h.dtype) / 4,
        lambda: n.astype(h.dtype) / float(limits.max),
        lambda: (n > given) ^ (n % 2 == 0),
        lambda: (n == n + 1) | (n - 1 >= given),  # floats would round the first to true
    )()
    h = _cell(s, h, seen)
    return [h, n], [h, n, n <= given]


def lookups(s):
    """Reads at a computed index, from a shared table, from a row's own, or from the state."""
    h, size = _hidden(s, [(1,), (3,), (5,), (9,)]), s.pick(1, 2, 5, 19)
    rows, width = len(h), s.pick(1, 4, 18)
    carried = s.integer_state(rows, low=-size - 2, high=size + 2)
    computed = _index(s, h, size)
    i = s.pick(computed, computed, carried)

    def table():
        return s.parameter(size, width)

    def own():
        return s.pick(s.parameter, s.input, lambda *_: _dense(s, h, size))(rows, size)

    def along(**options):
        return jnp.take_along_axis(own(), i[:, None], 1, **options)

    def without_nan(a):
        return jnp.where(jnp.isnan(a), 0.3, a)

    found = s.pick(
        lambda: table()[i],
        lambda: table()[i],
        lambda: table().T[:, i].T,
        lambda: table()[i, carried][:, None],
        lambda: table()[jnp.stack([i, carried], -1)].reshape(rows, -1),
        lambda: table().at[i].get(mode="fill", fill_value=-0.5),
        lambda: jnp.take(table(), i, 0, mode=s.pick("clip", "wrap")),
        lambda: jnp.take(table(), i, 0, mode="fill", fill_value=0.25),
        lambda: without_nan(jnp.take(table(), i, 0)),
        lambda: along(mode="clip"),
        lambda: without_nan(along()),
        lambda: own()[jnp.arange(rows), i][:, None],
        lambda: s.parameter(rows, size, width)[jnp.arange(rows), i],
        lambda: jax.vmap(lambda a, i: lax.dynamic_slice(a, [i], [min(size, 2)]))(own(), i),
        lambda: jax.vmap(lax.dynamic_index_in_dim, (None, 0))(table(), i)[:, 0],
        lambda: lax.dynamic_slice_in_dim(own(), i[0], 1, axis=1),  # one index for all rows
        lambda: s.integer_parameter(size, low=0, high=2**31 - 1)[i][:, None] % 3,
    )()
    h = _cell(s, h, found)
    return [h, computed.astype(carried.dtype)], [h, found]


def updates(s):
    """Writes at a fixed or a computed index, into a buffer that the state reads."""
    h, size = _hidden(s, [(1,), (3,), (5,), (9,)]), s.pick(2, 5, 19)
    rows, buffer = jnp.arange(len(h)), s.state(len(h), size)
    time = s.integer_state(low=-3, high=3)
    for _ in range(s.pick(1, 2)):
        pair, buffer = _squash(s, _dense(s, h, 2)), buffer * 0.7
        value, write = pair[:, 0], s.pick("set", "add")
        match s.pick("fixed", "fixed", "slice", "timed", "computed", "computed", "window", "twice"):
            case "fixed":
                buffer = getattr(buffer.at[:, s.pick(0, 1, -1, size)], write)(value)
            case "slice":
                buffer = getattr(buffer.at[:, s.pick(slice(2), slice(-2, None))], write)(pair)
            case "timed":
                buffer = s.pick(
                    getattr(buffer.at[:, time % size], write)(value),
                    lax.dynamic_update_slice_in_dim(buffer, pair, time, 1),
                )
            case "computed":
                mode = s.pick(None, "drop", "clip")
                buffer = getattr(buffer.at[rows, _index(s, h, size)], write)(value, mode=mode)
            case "window":
                update = jax.vmap(lambda a, new, i: lax.dynamic_update_slice(a, new, [i]))
                buffer = update(buffer, pair, _index(s, h, size))
            case "twice":  # two terms may meet in one place
                places = jnp.stack([_index(s, h, size).astype("int32") for _ in range(2)], -1)
                buffer = buffer.at[rows[:, None], places].add(pair)
    h = _cell(s, h, buffer)
    return [h.at[:, 0].set(1.0) if s.pick(True, False) else h, buffer, time + 1], [h, buffer]


def waves(s):
    """`sin`, `cos` and `pow`, also of large phases and of negative bases."""
    h = _hidden(s)
    a = _dense(s, h, h.shape[-1]) + s.input(*h.shape)
    functions = [
        jnp.sin,
        jnp.cos,
        lambda a: jnp.sin(5 * a) * jnp.cos(3 * a) / 5,
        lambda a: s.pick(jnp.sin, jnp.cos)(a + s.pick(-40.0, 11.0, 25.0)),
        lambda a: (
            a
            * s.pick(jnp.sin, jnp.cos)(s.input(*a.shape, scale=s.pick(1e3, 1e6, 1e20), grad=False))
        ),
        lambda a: (0.5 + jax.nn.sigmoid(a)) ** s.parameter(a.shape[-1]),
        lambda a: (1.5 + jnp.sin(a)) ** jnp.tanh(h),
        lambda a: 2.0 ** jnp.tanh(a),
        lambda a: (1 + a * a) ** s.pick(-0.5, 0.3, -2.5),
        lambda a: lax.pow(jnp.tanh(a) / 2 - 1, jnp.full_like(a, s.pick(2.0, 3.0, -1.0))) / 3,
    ]
    for _ in range(s.pick(1, 2, 3)):
        a = s.pick(*functions)(a)
    return [_squash(s, 0.5 * a + 0.3 * h)], [a]


def complex_states(s):
    """A state of complex numbers, which is linear or passes through its modulus or a matrix."""
    rows, width = s.pick(*_FEW_ROWS, (127,)), s.pick(1, 3, 8, 18, 70)
    z, drive = s.state(*rows, width, is_complex=True), s.input(*rows, width, is_complex=True)
    decay = s.pick(
        lambda: jnp.exp(-jnp.exp(s.parameter(width) - 1) + 3j * s.parameter(width)),
        lambda: 0.8 * jnp.exp(1j * s.input(*rows, width, scale=2)),
        lambda: (a := s.input(*rows, width, is_complex=True)) / (1 + jnp.abs(a)),
    )()
    mixed = s.pick(
        lambda: z,
        lambda: z,
        lambda: jnp.conj(z),
        lambda: z @ s.parameter(width, width, scale=0.3 / width**0.5, is_complex=True),
        lambda: z @ s.parameter(width, width, scale=0.4 / width**0.5),
        lambda: z / (1 + jnp.abs(z + 0.1)),
        lambda: z / (2 + 1j * z.real),
        lambda: z * z / (2 + (z * jnp.conj(z)).real),
        lambda: lax.complex(jnp.tanh(z.imag), jnp.sin(z.real)),
        lambda: jnp.where(s.integer_input(*rows, 1, low=0, high=4) == 0, 0, z),
    )()
    z = decay * mixed + s.pick(drive, drive, drive.real)
    read = (z * s.parameter(width, is_complex=True)).sum(-1).real
    return [z], s.pick([z], [read], [z.imag, read])


def narrow_rows(s):
    """Hundreds of rows, of one to five numbers each."""
    rows = s.pick(*_MANY_ROWS)
    states = [s.state(*rows, s.pick(1, 2, 3, 4, 5)) for _ in range(s.pick(1, 1, 2))]
    new = []
    for h in states:
        other = s.pick(*states, *new)
        match s.pick("cell", "cell", "gated", "elementwise", "normed", "columns"):
            case "cell":
                h = _cell(s, h, s.pick(*SMOOTH)(other))
            case "gated":
                gate = jax.nn.sigmoid(_dense(s, other, h.shape[-1]) + s.input(*rows, 1))
                h = gate * h * 0.9 + (1 - gate) * _cell(s, h)
            case "elementwise":
                leak = jax.nn.sigmoid(s.parameter(*s.pick(h.shape, h.shape[-1:], (*rows, 1))))
                h = _squash(s, leak * h + s.input(*h.shape) + other.mean(-1, keepdims=True) / 4)
            case "normed":
                h = jax.nn.softmax(_cell(s, h, other)) - h.mean(-1, keepdims=True) / 2
            case "columns":  # as the equations of a small physical system are written
                columns = jnp.unstack(h, axis=-1)
                moved = [a * 0.5 + jnp.sin(columns[n - 1]) * 0.3 for n, a in enumerate(columns)]
                h = jnp.stack(moved, -1) + s.input(*h.shape)
        new.append(h)
    return new, s.pick([new[0]], [new[-1].sum(-1)], [_dense(s, new[0], 2), new[-1].mean()], [])


def ensemble(s):
    """Each row has matrices of its own, which are constant or change at every step."""
    members, width = s.pick((2, 18), (3, 70), (9, 8), (37, 5), (127, 3), (256, 2), (64, 1))
    h = s.state(members, *s.pick((), (), (3,)), width)

    def product(a, outputs):
        depth, source = a.shape[-1], s.pick(s.parameter, s.parameter, s.input)
        scale = 0.6 / depth**0.5
        return s.pick(
            lambda: jnp.einsum("b...d,bde->b...e", a, source(members, depth, outputs, scale=scale)),
            lambda: jnp.einsum("bed,b...d->b...e", source(members, outputs, depth, scale=scale), a),
            lambda: jnp.einsum("b...d,dbe->b...e", a, source(depth, members, outputs, scale=scale)),
            lambda: jax.vmap(jnp.matmul)(a, source(members, depth, outputs, scale=scale)),
        )()

    a = s.pick(h, _squash(s, product(h, s.pick(2, 7))))
    bias = s.parameter(members, *[1] * (h.ndim - 2), width)
    a = product(a, width) + bias + s.input(*h.shape)
    h = _cell(s, h, a) if s.pick(True, False, False) else _squash(s, a)
    return [h], s.pick([h], [product(h, 2)])


def matrix_state(s):
    """A matrix for each row, which gains outer products and is read by products with vectors."""
    s.lasts(2, 7, 37, 64, 67, 130)
    rows = s.pick((), (1,), (3,), (2, 3))
    depth, width = s.pick((2, 3), (5, 4), (8, 8), (18, 7), (16, 33), (64, 48), (70, 64))
    memory, h = s.state(*rows, depth, width), s.state(*rows, width)
    is_fed_back = s.pick(True, False, False)

    def vector(size):
        a = s.input(*rows, size) + (_dense(s, h, size) / 2 if is_fed_back else 0)
        return a * lax.rsqrt(0.5 + jnp.sum(a * a, -1, keepdims=True))

    def outer(k, v):
        return s.pick(
            lambda: k[..., :, None] * v[..., None, :],
            lambda: k[..., :, None] @ v[..., None, :],
            lambda: jnp.einsum("...k,...v->...kv", k, v),
        )()

    def read(q, matrix):
        return s.pick(
            lambda: jnp.einsum("...k,...kv->...v", q, matrix),
            lambda: (q[..., None, :] @ matrix)[..., 0, :],
            lambda: jnp.sum(q[..., None] * matrix, -2),
        )()

    k, v = vector(depth), vector(width)
    decay = jax.nn.sigmoid(1 + s.input(*rows, *s.pick((1, 1), (depth, 1), (1, width))))
    match s.pick("added", "added", "delta", "delta", "squashed", "two terms"):
        case "added":
            new = decay * memory + outer(k, v)
        case "delta":
            new = s.pick(1, decay) * memory + outer(k, (v - read(k, memory)) / 2)
        case "squashed":
            new = jnp.tanh(decay * memory + outer(k, v))
        case "two terms":
            new = decay * memory + outer(k, v) - outer(vector(depth), h) / 4
    y = read(vector(depth), s.pick(new, new, memory))
    across = jnp.einsum("...kv,...v->...k", new, vector(width))
    return [new, _squash(s, (h + y) / 2)], s.pick(
        [y], [y], [y, across], [across, new[..., 0, :]], []
    )


def attention(s):
    """Each row attends to a memory of its own."""
    h, slots = _hidden(s, [(1,), (3,), (5,), (9,)]), s.pick(1, 2, 7, 30, 33)
    rows, depth, heads = len(h), s.pick(2, 8, 18), s.pick((), (), (2,))
    keys = s.parameter(rows, *heads, slots, depth)
    values = s.pick(keys, s.parameter(rows, *heads, slots, s.pick(3, 20)))
    query = _dense(s, h, depth * len(heads) + depth).reshape(rows, *heads, depth)
    scores = s.pick(
        lambda: jnp.einsum("...d,...sd->...s", query, keys),
        lambda: jnp.sum(query[..., None, :] * keys, -1),
        lambda: jnp.tanh(keys + query[..., None, :]) @ s.parameter(depth),
        lambda: _dense(s, jnp.tanh(keys + query[..., None, :]), 1)[..., 0],
    )()
    coverage = s.state(*scores.shape)
    scores -= s.pick(0, 0, coverage)
    if s.pick(True, False):
        lengths = s.integer_parameter(rows, *[1] * len(heads), 1, low=1, high=slots + 1)
        scores = jnp.where(jnp.arange(slots) < lengths, scores, s.pick(-1e9, -jnp.inf))
    weights = jax.nn.softmax(scores)
    context = s.pick(
        lambda: jnp.einsum("...s,...sv->...v", weights, values),
        lambda: jnp.sum(weights[..., None] * values, -2),
    )()
    h = _cell(s, h, context.reshape(rows, -1))
    return [h, coverage / 2 + weights], s.pick([h], [h, weights], [context])


def wide_state(s):
    """An elementwise state of channels by modes, as Mamba's, with sums along either axis."""
    s.lasts(2, 7, 37, 64, 67, 130)
    rows = s.pick((), (1,), (2,), (3,))
    channels, modes = s.pick((5, 3), (33, 4), (70, 16), (16, 130), (257, 5), (384, 16), (1031, 8))
    h = s.state(*rows, channels, modes)
    delta = jax.nn.softplus(s.input(*rows, channels) - 1)[..., None]
    decay = s.pick(
        lambda: jnp.exp(-delta * jnp.exp(s.parameter(channels, modes))),
        lambda: jnp.exp(-delta * jnp.exp(s.parameter(modes))),
        lambda: jax.nn.sigmoid(s.parameter(channels, modes)),
        lambda: jax.nn.sigmoid(s.input(*rows, 1, modes)),
    )()
    new = decay * h + delta * s.input(*rows, channels, 1) * s.input(*rows, 1, modes)
    new = s.pick(
        *[lambda: new] * 3,
        lambda: jnp.tanh(new),
        lambda: new - decay * h.mean(s.pick(-1, -2), keepdims=True) / 2,  # which couples them
    )()
    readers = [
        lambda: jnp.einsum("...dn,...n->...d", new, s.input(*rows, modes)),
        lambda: jnp.einsum("...dn,...d->...n", new, s.input(*rows, channels)) / channels**0.5,
        lambda: jnp.sum(new * s.parameter(channels, modes), -1),
        lambda: h.mean(-2),
        lambda: jnp.square(new).mean((-1, -2)),
    ]
    return [new], [s.pick(*readers)() for _ in range(s.pick(1, 1, 2))]


FAMILIES = {
    family.__name__: family
    for family in (
        *(sampling, integers, lookups, updates, waves, complex_states),
        *(narrow_rows, ensemble, matrix_state, attention, wide_state),
    )
}
