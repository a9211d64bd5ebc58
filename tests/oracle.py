"""The networks as plain loops over rows, episodes and steps, on PyTorch-named weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}
TAILS = ("", "_reverse")


def random_weights(
    rng, cell, inputs, hidden, layers=1, directions=1, proj=None, bias=True, peepholes=False
):
    """`bias` may also be "ih" or "hh", for that one alone."""
    gates, output, weights = GATES[cell] * hidden, proj or hidden, {}
    for layer, direction in np.ndindex(layers, directions):
        shapes = {
            "weight_ih": (gates, directions * output if layer else inputs),
            "weight_hh": (gates, output),
            "bias_ih": bias in (True, "ih") and (gates,),
            "bias_hh": bias in (True, "hh") and (gates,),
            "weight_hr": proj and (proj, hidden),
            "peepholes": peepholes and (3, hidden),
        }
        for name, shape in shapes.items():
            if shape:
                draw = rng.uniform(-1, 1, shape) / np.sqrt(hidden)
                weights[f"{name}_l{layer}{TAILS[direction]}"] = draw
    return weights


def logistic(z):
    return 1 / (1 + jnp.exp(-z))


@functools.partial(
    jax.jit, static_argnames=("cell", "activation", "gate_activation", "gate_clip", "reset_after")
)
def step(
    cell, w, x, state, activation=jnp.tanh, gate_activation=logistic, gate_clip=None, reset_after=True
):
    def part(k, name, vector):
        def rows(array):
            return jnp.split(array, GATES[cell])[k]

        bias = rows(w[f"bias_{name}"]) if f"bias_{name}" in w else 0
        return rows(w[f"weight_{name}"]) @ vector + bias

    def total(k):
        return part(k, "ih", x) + part(k, "hh", state[0])

    def bounded(z):
        return z if gate_clip is None else jnp.minimum(jnp.maximum(z, -gate_clip), gate_clip)

    def gate(z):
        return gate_activation(bounded(z))

    if cell == "lstm":
        peep = w.get("peepholes", (0, 0, 0))
        keep, write = gate(total(1) + peep[1] * state[1]), gate(total(0) + peep[0] * state[1])
        c = keep * state[1] + write * activation(bounded(total(2)))
        h = gate(total(3) + peep[2] * c) * activation(c)
        return (w["weight_hr"] @ h if "weight_hr" in w else h), c
    if cell == "gru":
        (h,), r, z = state, gate(total(0)), gate(total(1))
        recurrent = r * part(2, "hh", h) if reset_after else part(2, "hh", r * h)
        n = activation(bounded(part(2, "ih", x) + recurrent))
        return (n + z * (h - n),)
    return ((jax.nn.relu if cell == "relu" else activation)(bounded(total(0))),)


def episodes(valid, resets):
    """The real steps of one row, cut before each flagged one. The first list may be empty."""
    found = [[]]
    for t in np.flatnonzero(valid):
        if resets[t]:
            found.append([])
        found[-1].append(int(t))
    return found


def run_row(advance, x, state, valid, resets, backward):
    order = episodes(valid, resets)
    if backward:
        order = [steps[::-1] for steps in order[::-1] if steps]
    y = [jnp.zeros_like(state[0])] * len(x)
    for n, steps in enumerate(order):
        if n:
            state = tuple(map(jnp.zeros_like, state))
        for t in steps:
            state = advance(x[t], state)
            y[t] = state[0]
    return jnp.stack(y), state


def run(cell, weights, x, state, valid=None, resets=None, reverse=False, **formula):
    """`x` is [B, T, I]; `valid` and `resets` are concrete booleans [B, T]."""
    valid = np.ones(x.shape[:2], bool) if valid is None else valid
    resets = np.zeros(x.shape[:2], bool) if resets is None else resets
    first = state if cell == "lstm" else (state,)
    directions = 2 if "weight_hh_l0_reverse" in weights else 1
    last, outputs = [], []
    for index in range(len(first[0])):
        layer, direction = divmod(index, directions)
        suffix = f"_l{layer}{TAILS[direction]}"
        own = {k.removesuffix(suffix): v for k, v in weights.items() if k.endswith(suffix)}
        advance = functools.partial(step, cell, own, **formula)
        rows = [
            run_row(advance, x[b], [p[index, b] for p in first], *flags, reverse or direction)
            for b, flags in enumerate(zip(valid, resets, strict=True))
        ]
        y, final = jax.tree.map(lambda *a: jnp.stack(a), *[(y, tuple(s)) for y, s in rows])
        last.append(final)
        outputs.append(y)
        if direction == directions - 1:
            x, outputs = jnp.concatenate(outputs, axis=-1), []
    last = jax.tree.map(lambda *a: jnp.stack(a), *last)
    return x, (last if cell == "lstm" else last[0])
