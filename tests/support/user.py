"""A user's process on the stand-in GPU: ordinary programs, with no implementation named.

`user.py SETTINGS NAME...` runs the programs with those names, and prints one line of JSON.
"""

import json
import os
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from cases import case, cast, random_like
from suspects import counting_children

import jaxrnn
from jaxrnn._choice import supervisor

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def size(tree):
    return sum(jnp.square(leaf.astype("float32")).sum() for leaf in jax.tree.leaves(tree))


@program
def inference(rnn, x, state):
    return rnn(x, state)


@program
def final_state(rnn, x, state):
    return rnn(x, state)[1]


@program
def training(rnn, x, state):
    return jax.grad(lambda rnn: size(rnn(x)[0]))(rnn)


@program
def loss_on_the_final_state(rnn, x, state):
    return jax.grad(lambda rnn: size(rnn(x, state)[1][0]))(rnn)


@program
def all_states(rnn, x, state):
    return jax.value_and_grad(lambda rnn: size(rnn(x, state, all_states=True)[1]))(rnn)


@program
def jvp(rnn, x, state):
    return jax.jvp(lambda x: rnn(x, state)[0], (x,), (random_like(x),))


@program
def vmap_over_single_sequences(rnn, x, state):
    return jax.grad(lambda rnn: size(jax.vmap(rnn)(jnp.concatenate([x, -x, 2 * x] * 3))[0]))(rnn)


@program
def no_input_weights(rnn, x, state):
    ((weights,),) = rnn.layers
    inner = jaxrnn.LSTM([[jaxrnn.Weights(None, weights.w_hh, None, weights.b_hh)]])
    return jax.grad(lambda z: size(inner(z, state)))(x @ weights.w_ih)


@program
def gradient_penalty(rnn, x, state):
    return jax.grad(lambda rnn: size(jax.grad(lambda x: size(rnn(x, state)[0]))(x)))(rnn)


@program
def checkpoint(rnn, x, state):
    return jax.grad(lambda x: size(jax.checkpoint(lambda x: rnn(x, state)[0])(x)))(x)


@program
def per_example_gradients(rnn, x, state):
    return jax.vmap(jax.grad(lambda rnn, x: size(rnn(x)[0])), (None, 0))(rnn, x)


@program
def ensemble(rnn, x, state):
    members = jax.tree.map(lambda w: jnp.stack([w, -w, w / 2]), rnn)
    return jax.vmap(lambda rnn: rnn(x, state)[0])(members)


@program
def lengths(rnn, x, state):
    ends = np.arange(len(x)) * 3 % 11
    return jax.value_and_grad(lambda rnn: size(rnn(x, state, lengths=ends)[0]))(rnn)


@program
def both_directions(rnn, x, state):
    ((weights,),) = rnn.layers
    return jaxrnn.LSTM([[weights, jax.tree.map(jnp.negative, weights)]])(x)


@program
def cell_in_a_loop(rnn, x, state):
    ((weights,),) = rnn.layers

    def last(w_hh):
        def step(state, x):
            return jaxrnn.cells.lstm(x @ weights.w_ih + state[0] @ w_hh, state[1]), None

        return size(jax.lax.scan(step, (state[0][0], state[1][0]), x.swapaxes(0, 1))[0])

    return jax.grad(last)(weights.w_hh)


def error_of(got, want):
    pairs = zip(*(jax.tree.leaves(cast(tree, "float32")) for tree in (got, want)), strict=True)
    errors = [np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]
    return float(np.nan_to_num(errors, nan=np.inf).max())


def main(names, hidden=20, batch=3, dtype="float32", device=0, devices=1, named=None, hang=60):
    supervisor.HANG_SECONDS, children = hang, []
    subprocess.Popen = counting_children(children)
    c = case("lstm", batch=batch, steps=10, hidden=hidden, dtype=dtype)
    arguments = c.rnn, c.x, c.state
    functions = [jax.jit(PROGRAMS[name]) for name in names]
    with jax.default_device(jax.devices("cpu")[0]), jaxrnn.default_implementation("reference"):
        answers = [function(*cast(arguments, "float32")) for function in functions]
    if devices > 1:
        mesh = jax.sharding.Mesh(jax.devices()[:devices], "rows")
        specs = jax.P(), jax.P("rows"), jax.P(None, "rows")
        arguments = jax.device_put(arguments, tuple(jax.NamedSharding(mesh, s) for s in specs))

    with (
        jax.default_device(jax.devices()[device]),
        jaxrnn.default_implementation(named),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        traced = [function.trace(*arguments) for function in functions]
        trials = len(children)
        programs = [one.lower().compile() for one in traced]
        errors = [error_of(run(*arguments), a) for run, a in zip(programs, answers, strict=True)]
        explanation = c.rnn.explain(c.x)
    return {
        "process": os.getpid(),
        "errors": errors,
        "trials": [child.pid for child in children[:trials]],
        "checks": [child.pid for child in children[trials:]],
        "warnings": [str(one.message) for one in caught if one.category is RuntimeWarning],
        "uses_kernels": ["jaxrnn_cuda_" in one.as_text() for one in programs],
        "implementation": explanation.implementation,
    }


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[2:], **json.loads(sys.argv[1]))))
