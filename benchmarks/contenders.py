"""Each implementation's form of the three jobs, on the same weights and input.

infer    y
train    the gradient of sum(y²) in the weights and x
penalty  the weight gradient of the squared x-gradient of that loss

Given `lengths`, each stops a row after that many steps, and its y is zero from there on.
"""

import dataclasses
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxrnn
from jaxrnn import interop


class Unable(Exception):
    """The contender cannot do this job."""


@dataclasses.dataclass
class Entry:
    """One job, ready to be timed. `run` waits for its result."""

    run: Callable[[], Any]
    compile_seconds: float | None = None
    temporary_bytes: int | None = None
    swaps_axes: bool = False  # its time and batch axes are the other way round from the input's


# From a network, its input, a job's name and, optionally, `time_major` and `lengths`.
Contender = Callable[..., Entry]
# From weights, input and any operands by name, to y.
Apply = Callable[..., jax.Array]


def jax_entry(apply: Apply, weights: Any, x: Any, job: str, lengths: Any = None) -> Entry:
    """Compiles a job. Any `lengths` are an argument of the program, as they are in training."""

    def infer(weights: Any, x: jax.Array, operands: dict[str, Any]) -> jax.Array:
        return apply(weights, x, **operands)

    def loss(*args: Any) -> jax.Array:
        return jnp.sum(infer(*args) ** 2)

    def train(*args: Any) -> Any:
        return jax.grad(loss, (0, 1))(*args)[::-1]

    def penalty(*args: Any) -> jax.Array:
        return jnp.sum(jax.grad(loss, 1)(*args) ** 2)

    jobs: dict[str, Any] = {"infer": infer, "train": train, "penalty": jax.grad(penalty)}
    args = weights, x, {} if lengths is None else {"lengths": jnp.asarray(lengths)}
    start = time.perf_counter()
    compiled: Any = jax.jit(jobs[job]).lower(*args).compile()
    seconds = time.perf_counter() - start
    temporary = compiled.memory_analysis().temp_size_in_bytes
    return Entry(lambda: jax.block_until_ready(compiled(*args)), seconds, temporary)


def apply_ours(
    implementation: str | None, options: dict[str, Any], network: Any, x: jax.Array, **operands: Any
) -> jax.Array:
    return network(x, implementation=implementation, **{"time_major": True} | options | operands)[0]


def ours(implementation: str | None, network: Any, x: jax.Array, job: str, **options: Any) -> Entry:
    constants = {name: value for name, value in options.items() if name != "lengths"}
    apply = functools.partial(apply_ours, implementation, constants)
    try:
        # A second derivative may never reach the vendor's library, and so never be refused.
        network.explain(x, implementation=implementation, **{"time_major": True} | options)
        return with_heap_scratch(jax_entry(apply, network, x, job, options.get("lengths")))
    except jaxrnn.UnsupportedError as reason:
        raise Unable(str(reason)) from None


def our_drop_in(
    network: Any, x: jax.Array, job: str, time_major: bool = True, lengths: Any = None
) -> Entry:
    return with_heap_scratch(flax_rnn(True, network, x, job, time_major, lengths))


def with_heap_scratch(entry: Entry) -> Entry:
    import _jaxrnn

    _jaxrnn.take_peak_scratch_bytes()
    for _ in range(3):  # two kernels may or may not overlap
        entry.run()
    entry.temporary_bytes += _jaxrnn.take_peak_scratch_bytes()
    return entry


def _stacked(one_pass: Callable[[Any, jax.Array, bool], jax.Array], layers: Any, x: Any) -> Any:
    for layer in layers:
        x = jnp.concatenate([one_pass(w, x, bool(d)) for d, w in enumerate(layer)], axis=-1)
    return x


def _real_steps(steps: int, lengths: jax.Array) -> jax.Array:
    """Returns booleans `[T, B, 1]`."""
    return jnp.arange(steps)[:, None, None] < lengths[None, :, None]


def scan(
    unroll: int, network: Any, x: jax.Array, job: str, time_major: bool = True, lengths: Any = None
) -> Entry:
    def apply(network: Any, x: jax.Array, lengths: Any = None) -> jax.Array:
        if time_major:
            return apply_scan(unroll, network, x, lengths)
        return apply_scan(unroll, network, x.swapaxes(0, 1), lengths).swapaxes(0, 1)

    return jax_entry(apply, network, x, job, lengths)


def apply_scan(unroll: int, network: Any, x: jax.Array, lengths: Any = None) -> jax.Array:
    """`lax.scan` with the input projection hoisted out of the loop."""

    def over_time(step: Any, state: Any, from_x: jax.Array, reverse: bool) -> jax.Array:
        if lengths is None:
            return lax.scan(step, state, from_x, reverse=reverse, unroll=unroll)[1]

        def masked_step(old: Any, inputs: Any) -> Any:
            from_x, real = inputs
            new, y = step(old, from_x)
            return jax.tree.map(functools.partial(jnp.where, real), new, old), jnp.where(real, y, 0)

        inputs = from_x, _real_steps(len(from_x), lengths)
        return lax.scan(masked_step, state, inputs, reverse=reverse, unroll=unroll)[1]

    def lstm(w: Any, x: jax.Array, reverse: bool) -> jax.Array:
        def step(state: Any, from_x: jax.Array) -> Any:
            i, f, g, o = jnp.split(from_x + state[0] @ w.w_hh, 4, axis=-1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        zeros = jnp.zeros((x.shape[1], len(w.w_hh)), x.dtype)
        from_x = x @ w.w_ih + (w.b_ih + w.b_hh)
        return over_time(step, (zeros, zeros), from_x, reverse)

    def gru(w: Any, x: jax.Array, reverse: bool) -> jax.Array:
        def step(h: jax.Array, from_x: jax.Array) -> Any:
            x_r, x_z, x_n = jnp.split(from_x, 3, axis=-1)
            h_r, h_z, h_n = jnp.split(h @ w.w_hh + w.b_hh, 3, axis=-1)
            z = jax.nn.sigmoid(x_z + h_z)
            h = (1 - z) * jnp.tanh(x_n + jax.nn.sigmoid(x_r + h_r) * h_n) + z * h
            return h, h

        zeros = jnp.zeros((x.shape[1], len(w.w_hh)), x.dtype)
        return over_time(step, zeros, x @ w.w_ih + w.b_ih, reverse)

    one_pass = lstm if isinstance(network, jaxrnn.LSTM) else gru
    return _stacked(one_pass, network.layers, x)


def flax_cell(network: Any) -> Any:
    """The linen cell that computes one layer of this network."""
    import flax.linen as nn

    w_hh = network.layers[0][0].w_hh
    cell = nn.OptimizedLSTMCell if isinstance(network, jaxrnn.LSTM) else nn.GRUCell
    return cell(len(w_hh), param_dtype=w_hh.dtype)


def flax_parameters(network: Any, w: Any) -> dict[str, Any]:
    """That cell's parameters, from one layer's weights."""
    is_lstm = isinstance(network, jaxrnn.LSTM)
    gates = "ifgo" if is_lstm else "rzn"
    parts = (jnp.split(a, len(gates), axis=-1) for a in (w.w_ih, w.w_hh, w.b_ih, w.b_hh))
    cell = {}
    for gate, w_ih, w_hh, b_ih, b_hh in zip(gates, *parts, strict=True):
        cell[f"i{gate}"], cell[f"h{gate}"] = {"kernel": w_ih}, {"kernel": w_hh}
        if gate == "n":
            cell["in"]["bias"], cell["hn"]["bias"] = b_ih, b_hh
        else:
            cell[f"{'h' if is_lstm else 'i'}{gate}"]["bias"] = b_ih + b_hh
    return cell


def flax_rnn(
    drop_in: bool,
    network: Any,
    x: jax.Array,
    job: str,
    time_major: bool = True,
    lengths: Any = None,
) -> Entry:
    """One linen model, on Flax's `RNN` or on ours."""
    import flax.linen as nn

    import jaxrnn.linen

    def one_pass(lengths: Any, parameters: Any, x: jax.Array, reverse: bool) -> Any:
        rnn = jaxrnn.linen.RNN if drop_in else nn.RNN
        model = rnn(flax_cell(network), time_major=time_major, reverse=reverse, keep_order=True)
        return model.apply({"params": {"cell": parameters}}, x, seq_lengths=lengths)

    def apply(layers: Any, x: jax.Array, lengths: Any = None) -> jax.Array:
        y = _stacked(functools.partial(one_pass, lengths), layers, x)
        if lengths is None:
            return y
        real = _real_steps(
            x.shape[0 if time_major else 1], lengths
        )  # Flax runs on through the padding
        return jnp.where(real if time_major else real.swapaxes(0, 1), y, 0)

    layers = [[flax_parameters(network, w) for w in layer] for layer in network.layers]
    return jax_entry(apply, layers, x, job, lengths)


def jax_experimental(
    network: Any, x: jax.Array, job: str, time_major: bool = True, lengths: Any = None
) -> Entry:
    from jax.experimental import rnn

    if not isinstance(network, jaxrnn.LSTM) or x.dtype != jnp.float32 or job == "penalty":
        raise Unable("it has only the LSTM, float32 and first derivatives")
    x = x.swapaxes(0, 1) if time_major else x  # it is batch-major, and is not charged for this
    (batch, steps, inputs), layers = x.shape, len(network.layers)
    h, c = network.initial_state(batch)
    full = jnp.full(batch, steps, jnp.int32)

    def apply(flat: jax.Array, x: jax.Array, lengths: jax.Array = full) -> jax.Array:
        return rnn.lstm(x, h, c, flat, lengths, inputs, h.shape[-1], layers, 0.0, len(h) > layers)[
            0
        ]

    entry = jax_entry(apply, interop.to_cudnn(network), x, job, lengths)
    entry.swaps_axes = time_major
    return entry


def torch_nn(
    network: Any, x: jax.Array, job: str, time_major: bool = True, lengths: Any = None
) -> Entry:
    import torch

    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        raise Unable("this build of torch has no GPU")
    dtype, layers = getattr(torch, str(x.dtype)), network.layers
    module = getattr(torch.nn, type(network).__name__)(
        x.shape[-1],
        len(layers[0][0].w_hh),
        len(layers),
        bidirectional=len(layers[0]) == 2,
        batch_first=not time_major,
    )
    named = interop.to_torch(network)
    module.load_state_dict({k: torch.tensor(v.astype("float32")) for k, v in named.items()})
    module.to(device, dtype).flatten_parameters()
    weights = list(module.parameters())
    inputs = torch.tensor(np.asarray(x, "float32"), device=device, dtype=dtype, requires_grad=True)
    lengths = None if lengths is None else torch.tensor(lengths, dtype=torch.int64)

    def forward() -> Any:
        if lengths is None:
            return module(inputs)[0]
        rnn, steps = torch.nn.utils.rnn, x.shape[0 if time_major else 1]
        packed = rnn.pack_padded_sequence(inputs, lengths, not time_major, enforce_sorted=False)
        return rnn.pad_packed_sequence(module(packed)[0], not time_major, total_length=steps)[0]

    def infer() -> Any:
        with torch.inference_mode():
            return forward()

    def train() -> Any:
        return torch.autograd.grad(forward().square().sum(), [inputs, *weights])

    def penalty() -> Any:
        with torch.backends.cudnn.flags(enabled=False):  # it has no second derivative
            loss = forward().square().sum()
            (slope,) = torch.autograd.grad(loss, inputs, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), weights)

    def run() -> Any:
        result = {"infer": infer, "train": train, "penalty": penalty}[job]()
        if device == "cuda":
            torch.cuda.synchronize()
        return result

    return Entry(run)


def onnx_runtime(
    network: Any, x: jax.Array, job: str, time_major: bool = True, lengths: Any = None
) -> Entry:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    if job != "infer" or x.dtype != jnp.float32:
        raise Unable("it is timed on float32 inference only")
    is_lstm, hidden = isinstance(network, jaxrnn.LSTM), len(network.layers[0][0].w_hh)
    order = [0, 3, 1, 2] if is_lstm else [1, 0, 2]

    def onnx_layout(layer: Any, name: str) -> np.ndarray:
        gates = [np.split(np.asarray(getattr(w, name)).T, len(order)) for w in layer]
        return np.stack([np.concatenate([parts[k] for k in order]) for parts in gates])

    nodes, constants = [], {"joined": np.array([0, 0, -1]), "axis": np.array([1])}
    for n, layer in enumerate(network.layers):
        constants[f"W{n}"], constants[f"R{n}"] = (onnx_layout(layer, k) for k in ("w_ih", "w_hh"))
        constants[f"B{n}"] = np.hstack([onnx_layout(layer, k) for k in ("b_ih", "b_hh")])
        attributes: dict[str, Any] = {} if is_lstm else {"linear_before_reset": 1}
        attributes["direction"] = "bidirectional" if len(layer) == 2 else "forward"
        operands, operator = [f"{k}{n}" for k in "xWRB"], type(network).__name__
        operands += [] if lengths is None else ["sequence_lens"]
        nodes.append(
            helper.make_node(operator, operands, [f"y{n}"], hidden_size=hidden, **attributes)
        )
        if len(layer) == 2:
            nodes.append(helper.make_node("Transpose", [f"y{n}"], [f"t{n}"], perm=[0, 2, 1, 3]))
            nodes.append(helper.make_node("Reshape", [f"t{n}", "joined"], [f"x{n + 1}"]))
        else:
            nodes.append(helper.make_node("Squeeze", [f"y{n}", "axis"], [f"x{n + 1}"]))
    if not time_major:  # its CPU operators refuse `layout=1`
        nodes.insert(0, helper.make_node("Transpose", ["x"], ["x0"], perm=[1, 0, 2]))
        nodes.append(helper.make_node("Transpose", nodes[-1].output, ["y"], perm=[1, 0, 2]))
    feed = {nodes[0].input[0]: np.asarray(x)}
    feed |= {} if lengths is None else {"sequence_lens": np.asarray(lengths, "int32")}
    graph = helper.make_graph(
        nodes,
        "rnn",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feed.items()
        ],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = processors()
    start = time.perf_counter()
    runtime = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return Entry(lambda: runtime.run(None, feed), time.perf_counter() - start)


def processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def peers(platform: str) -> dict[str, Contender]:
    everywhere: dict[str, Contender] = {
        "scan": functools.partial(scan, 1),
        "scan unroll=8": functools.partial(scan, 8),
        "flax": functools.partial(flax_rnn, False),
        "torch": torch_nn,
    }
    if platform == "cpu":
        return everywhere | {"onnxruntime": onnx_runtime}
    return everywhere | {"jax.experimental.rnn": jax_experimental}
