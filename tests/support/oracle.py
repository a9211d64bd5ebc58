"""The networks as plain NumPy loops over rows, episodes and steps, on PyTorch-named weights.

Autograd differentiates them, so neither the values nor the derivatives owe anything to JAX.
"""

import functools

import autograd
import autograd.numpy as np
from jax import tree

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
    return (1 + np.tanh(z / 2)) / 2  # whose derivative survives any z


def relu(z):
    return z * (z > 0)


def step(
    cell,
    w,
    x,
    state,
    activation=np.tanh,
    gate_activation=logistic,
    gate_clip=None,
    reset_after=True,
):
    def affine(name, vector):
        return np.reshape(
            np.dot(w[f"weight_{name}"], vector) + w.get(f"bias_{name}", 0), (GATES[cell], -1)
        )

    def bounded(z):
        return z if gate_clip is None else np.clip(z, -gate_clip, gate_clip)

    def gate(z):
        return gate_activation(bounded(z))

    from_x, from_h = affine("ih", x), affine("hh", state[0])
    total = from_x + from_h
    if cell == "lstm":
        peep = w.get("peepholes", (0, 0, 0))
        keep, write = gate(total[1] + peep[1] * state[1]), gate(total[0] + peep[0] * state[1])
        c = keep * state[1] + write * activation(bounded(total[2]))
        h = gate(total[3] + peep[2] * c) * activation(c)
        return (np.dot(w["weight_hr"], h) if "weight_hr" in w else h), c
    if cell == "gru":
        (h,), r, z = state, gate(total[0]), gate(total[1])
        recurrent = r * from_h[2] if reset_after else affine("hh", r * h)[2]
        n = activation(bounded(from_x[2] + recurrent))
        return (n + z * (h - n),)
    return ((relu if cell == "relu" else activation)(bounded(total[0])),)


def single_step(cell, gates, *rest):
    """`jaxrnn.cells.lstm` or `gru`, whose arguments already hold the products."""
    if gates.ndim > 1:
        return vmap(functools.partial(single_step, cell))(gates, *rest)
    hidden = len(rest[-1])
    weights = {"weight_ih": np.eye(len(gates)), "weight_hh": np.zeros((len(gates), hidden))}
    if cell == "lstm":
        return step(cell, weights, gates, (np.zeros(hidden), *rest))
    return step(cell, weights | {"bias_hh": rest[0]}, gates, rest[1:])[0]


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
    zeros = [np.zeros(part.shape) for part in state]
    y = zeros[:1] * len(x)
    for n, steps in enumerate(order):
        state = zeros if n else state
        for t in steps:
            state = advance(x[t], state)
            y[t] = state[0]
    return np.stack(y), *state


def run(cell, weights, x, state, valid=None, resets=None, reverse=False, **formula):
    """`x` is [B, T, I]; `valid` and `resets` are booleans [B, T]."""
    valid = np.ones(x.shape[:2], bool) if valid is None else valid
    resets = np.zeros(x.shape[:2], bool) if resets is None else resets
    first = state if cell == "lstm" else (state,)
    directions, last = 2 if "weight_hh_l0_reverse" in weights else 1, []
    for layer in range(len(first[0]) // directions):
        outputs = []
        for direction in range(directions):
            suffix = f"_l{layer}{TAILS[direction]}"
            own = {k.removesuffix(suffix): v for k, v in weights.items() if k.endswith(suffix)}
            advance = functools.partial(step, cell, own, **formula)
            rows = [
                run_row(
                    advance, x[b], [p[len(last), b] for p in first], *flags, reverse or direction
                )
                for b, flags in enumerate(zip(valid, resets, strict=True))
            ]
            y, *final = map(np.stack, zip(*rows, strict=True))
            outputs.append(y)
            last.append(final)
        x = np.concatenate(outputs, axis=-1)
    state = tuple(map(np.stack, zip(*last, strict=True)))
    return x, (state if cell == "lstm" else state[0])


def inner(a, b):
    return sum(np.sum(p * q) for p, q in zip(tree.leaves(a), tree.leaves(b), strict=True))


def gradient(loss, *args):
    """In all the arguments, which may be pytrees. It nests to any order."""
    leaves, structure = tree.flatten(args)
    flat = autograd.grad(lambda *a: loss(*structure.unflatten(a)), tuple(range(len(leaves))))
    return structure.unflatten(list(flat(*leaves)))


def with_gradients(function, args, cotangents):
    return function(*args), gradient(lambda *a: inner(function(*a), cotangents), *args)


# JAX's transforms, by Autograd and Python loops, so that a test can write a composition once.


def grad(loss, argnums=0):
    def slope(*args):
        def of_chosen(chosen):
            return loss(*(chosen.get(n, a) for n, a in enumerate(args)))

        numbers = argnums if isinstance(argnums, tuple) else (argnums,)
        (found,) = gradient(of_chosen, {n: args[n] for n in numbers})
        return tuple(found[n] for n in numbers) if isinstance(argnums, tuple) else found[argnums]

    return slope


def vjp(function, *args):
    return function(*args), lambda bar: gradient(lambda *a: inner(function(*a), bar), *args)


def jvp(function, args, direction):
    def flat(distance):
        results = function(*tree.map(lambda a, d: a + distance * d, args, direction))
        return np.concatenate([np.ravel(leaf) for leaf in tree.leaves(results)])

    results = function(*args)
    leaves, structure = tree.flatten(results)
    _, slopes = autograd.make_jvp(flat)(0.0)(1.0)
    ends = np.cumsum([np.size(leaf) for leaf in leaves])
    return results, structure.unflatten(
        np.reshape(slopes[end - np.size(leaf) : end], np.shape(leaf))
        for leaf, end in zip(leaves, ends, strict=True)
    )


def jacfwd(function):
    """Of a function of one vector."""
    return lambda u: stack([jvp(function, (u,), (e,))[1] for e in np.eye(len(u))], axis=-1)


jacrev = jacfwd


def stack(trees, axis=0):
    return tree.map(lambda *leaves: np.stack(leaves, axis), *trees)


def _slices(arrays):
    count = len(tree.leaves(arrays)[0])
    return [tree.map(lambda a, n=n: a[n], arrays) for n in range(count)]


def vmap(function):
    return lambda *args: stack([function(*member) for member in _slices(args)])


def scan(function, carry, xs):
    ys = []
    for x in _slices(xs):
        carry, y = function(carry, x)
        ys.append(y)
    return carry, stack(ys)


def checkpoint(function):
    return function


def linear_transpose(function, *args):
    return vjp(function, *args)[1]
