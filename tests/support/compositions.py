"""Compositions of transforms, for `Problem.check_transform`.

Each takes `lib`, which is `JAX` or the oracle; `run(weights, x, state, flags)`; and its arguments.
"""

import types

import jax
import numpy as np
from cases import random_like, score
from jax import tree

EVERYTHING = (0, 1, 2)
_TRANSFORMS = "grad", "vjp", "jvp", "jacfwd", "jacrev", "linear_transpose", "checkpoint", "vmap"
JAX = types.SimpleNamespace(
    np=jax.numpy, scan=jax.lax.scan, **{name: getattr(jax, name) for name in _TRANSFORMS}
)


def _loss(lib, run, flags):
    return lambda *args: score(run(*args, flags), lib.np)


def _slope(lib, function):
    return lambda *args: lib.jvp(function, args, random_like(args))[1]


def _penalty(lib, loss):
    return lambda *args: lib.np.sum(lib.grad(loss, 1)(*args) ** 2)


def pair(lib, arrays):
    return tree.map(lambda a, b: lib.np.stack([a, b / 4]), arrays, random_like(arrays))


def _moved(arrays, u):
    """Along two directions, which keeps a Jacobian small."""
    directions = random_like(arrays, 2), random_like(arrays, 3)
    return tree.map(lambda a, p, q: a + u[0] * p + u[1] * q, arrays, *directions)


def jvp(lib, run, args, flags):
    return lib.jvp(lambda *args: run(*args, flags), args, random_like(args))


def jvp_of_jvp(lib, run, args, flags):
    return _slope(lib, _slope(lib, lambda *args: run(*args, flags)))(*args)


def grad_of_jvp(lib, run, args, flags):
    return lib.grad(_slope(lib, _loss(lib, run, flags)), EVERYTHING)(*args)


def jvp_of_grad(lib, run, args, flags):
    return _slope(lib, lib.grad(_loss(lib, run, flags), EVERYTHING))(*args)


def grad_of_grad(lib, run, args, flags):
    def slope(*args):
        gradient = lib.grad(_loss(lib, run, flags), EVERYTHING)(*args)
        products = tree.map(lambda g, d: lib.np.sum(g * d), gradient, random_like(args))
        return sum(tree.leaves(products))

    return lib.grad(slope, EVERYTHING)(*args)


def meta_step(lib, run, args, flags):
    loss = _loss(lib, run, flags)

    def after_a_step(*args):
        return loss(*tree.map(lambda a, g: a - g / 64, args, lib.grad(loss, EVERYTHING)(*args)))

    return lib.grad(after_a_step, EVERYTHING)(*args)


def penalty(lib, run, args, flags):
    return lib.grad(_penalty(lib, _loss(lib, run, flags)), EVERYTHING)(*args)


def checkpointed_penalty(lib, run, args, flags):
    return penalty(lib, lib.checkpoint(run), args, flags)


def hessian(lib, run, args, flags):
    (weights, x, state), loss = args, _loss(lib, run, flags)
    return lib.jacfwd(lib.grad(lambda u: loss(weights, _moved(x, u), state)))(np.zeros(2, x.dtype))


def third_order(lib, run, args, flags):
    return lib.grad(lambda *args: score(penalty(lib, run, args, flags), lib.np), EVERYTHING)(*args)


def gradient(lib, run, args, flags):
    return lib.grad(_loss(lib, run, flags), EVERYTHING)(*args)


def checkpoint(lib, run, args, flags):
    return gradient(lib, lib.checkpoint(run), args, flags)


def scan(lib, run, args, flags):
    def chunks(weights, x, state, flags):
        return lib.scan(lambda state, x: run(weights, x, state, flags)[::-1], state, pair(lib, x))

    return gradient(lib, chunks, args, flags)


def _both_orders(lib, flags):
    return tree.map(lambda a: lib.np.stack([a, a[::-1]]), flags)


def grad_of_vmap_over_data(lib, run, args, flags):
    def mapped(weights, x, state, flags):
        each = lib.vmap(lambda x, flags: run(weights, x, state, flags))
        return each(pair(lib, x), _both_orders(lib, flags))

    return gradient(lib, mapped, args, flags)


def grad_of_vmap_over_weights(lib, run, args, flags):
    def mapped(weights, *rest):
        return lib.vmap(lambda weights: run(weights, *rest))(weights)

    return gradient(lib, mapped, (pair(lib, args[0]), *args[1:]), flags)


def vmap_with_constant_lengths(lib, run, args, flags):
    weights, x, state = args
    lengths = {"lengths": np.array([3, 0, 2])}
    return lib.vmap(lambda state: run(weights, x, state, lengths))(pair(lib, state))


def vmap_of_grad_over_x(lib, run, args, flags):
    weights, x, state = args
    return lib.vmap(lambda x: gradient(lib, run, (weights, x, state), flags))(pair(lib, x))


def vmap_of_grad_over_weights(lib, run, args, flags):
    return lib.vmap(lambda w: gradient(lib, run, (w, *args[1:]), flags))(pair(lib, args[0]))


def vmap_of_grad_over_flags(lib, run, args, flags):
    return lib.vmap(lambda flags: gradient(lib, run, args, flags))(_both_orders(lib, flags))


def many_cotangents(lib, run, args, flags):
    weights, x, state = args
    outputs, pull_back = lib.vjp(lambda x: run(weights, x, state, flags), x)
    return pull_back(outputs), lib.vmap(pull_back)(pair(lib, outputs))


def transposed_pull_back(lib, run, args, flags):
    weights, x, state = args
    outputs, pull_back = lib.vjp(lambda x: run(weights, x, state, flags), x)
    return lib.linear_transpose(pull_back, outputs)((random_like(x),))


def jacobians_in_the_weights(lib, run, args, flags):
    weights, x, state = args

    def last(u):
        return run(_moved(weights, u), x, state, flags)[0][-1, -1]

    return [jacobian(last)(np.zeros(2, x.dtype)) for jacobian in (lib.jacfwd, lib.jacrev)]
