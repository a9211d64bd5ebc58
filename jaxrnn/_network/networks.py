"""The public networks `LSTM`, `GRU` and `SimpleRNN`, and the class that they share."""

import contextlib
import dataclasses
import functools
import itertools
import math
import numbers
import pkgutil
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxrnn._choice import settings
from jaxrnn._choice.choose import Explanation, choose, explain
from jaxrnn._core.arguments import (
    Arguments,
    check_arguments,
    check_flag,
    check_key,
    check_network,
    check_repeat_on_skip,
)
from jaxrnn._core.arrays import as_array, as_float_type, as_size, promoted_type
from jaxrnn._core.cell import Activation, Cell, GRUCell, LSTMCell, ReluCell, TanhCell
from jaxrnn._core.stack import RepeatOnSkip, State
from jaxrnn._core.weights import Layers, Sizes, Weights, present
from jaxrnn._network.execute import execute

Shapes = list[list[dict[str, tuple[int, ...]]]]
# The largest hidden size, input size and number of layers. They are far above real use, and beyond
# them a size could overflow inside XLA, which ends the process.
_WIDEST, _LARGEST_INPUT, _DEEPEST = 2**17, 2**26, 2**12


def _option(default: Any) -> Any:
    """Returns a keyword-only field that is part of the pytree's structure."""
    return dataclasses.field(default=default, kw_only=True, metadata={"static": True})


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Network:
    """An immutable pytree whose leaves are exactly the weights.

    Attributes:
        layers: `layers[layer][direction]` is a `Weights`. Two directions make a layer
            bidirectional. Shapes are checked at the call, since JAX rebuilds pytrees with stacked
            or dummy leaves.
        reverse: Every layer of a one-direction network reads backwards. Outputs stay aligned
            with the input.
        activation: A name in `jax.nn`, or a function.
        gate_clip: Bounds the whole pre-activation of every gate and of the candidate.
        repeat_on_skip: With True, a skipped step repeats the last output, or the given `h` before
            the first, as in Keras on JAX. With `"after_first"` it gives zeros until the call's
            first real step, as in Keras on TensorFlow or PyTorch.
    """

    _cell_class: ClassVar[type[Cell]]

    layers: Layers
    reverse: bool = _option(False)
    activation: str | Activation = _option("tanh")
    gate_clip: float | None = _option(None)
    repeat_on_skip: RepeatOnSkip = _option(False)

    def __post_init__(self) -> None:
        if isinstance(self.layers, list | tuple):
            layers = tuple(tuple(x) if isinstance(x, list) else x for x in self.layers)
            object.__setattr__(self, "layers", layers)
        check_flag("reverse", self.reverse)
        check_repeat_on_skip(self.repeat_on_skip)
        cell_of(self)

    @classmethod
    def init(
        cls,
        key: jax.Array,
        input_size: int,
        hidden_size: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        **options: Any,
    ) -> Self:
        """Returns a network with every weight drawn uniformly from ±1/√H.

        Args:
            key: One key from `jax.random.key`.
            input_size: I, the width of `x`.
            hidden_size: H, the number of units in each layer and direction.
            num_layers: How many layers are stacked.
            bidirectional: Whether each layer also reads backwards, with weights of its own.
            bias: Whether there are `b_ih` and `b_hh`.
            dtype: The weights' type: float32, bfloat16, float16 or float64.
            **options: For the class, such as `activation`.
        """
        shapes = weight_shapes(cls, input_size, hidden_size, num_layers, bidirectional, bias)
        return cls._draw(key, shapes, dtype, options)

    @classmethod
    def _draw(
        cls, key: jax.Array, shapes: Shapes, dtype: DTypeLike, options: dict[str, Any]
    ) -> Self:
        """Returns a network with random weights of these shapes."""
        check_key(key)
        dtype = as_float_type("dtype", dtype)
        bound = 1 / math.sqrt(shapes[0][0]["w_ih"][1] // cls._cell_class.gates)
        keys = (jax.random.fold_in(key, n) for n in itertools.count())

        def draw(shapes: dict[str, tuple[int, ...]]) -> Weights:
            uniform = functools.partial(
                jax.random.uniform, dtype=dtype, minval=-bound, maxval=bound
            )
            return Weights(**{name: uniform(next(keys), shape) for name, shape in shapes.items()})

        network = cls(tuple(tuple(map(draw, layer)) for layer in shapes), **options)
        checked_layers(network)
        return network

    def __call__(
        self,
        x: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        mask: Any = None,
        resets: Any = None,
        time_major: bool = False,
        dropout: ArrayLike = 0.0,
        recurrent_dropout: ArrayLike = 0.0,
        key: jax.Array | None = None,
        all_states: bool = False,
        precision: jax.lax.PrecisionLike = None,
        implementation: str | None = None,
    ) -> tuple[jax.Array, Any]:
        """Runs the network over whole sequences.

        A skipped step outputs zeros, passes the state through and gets a zero gradient.

        Args:
            x: `[B, T, I]`; `[T, B, I]` with `time_major`; or `[T, I]` for one sequence, which
                drops the B axis from every other argument and result too. For one step, see `step`.
            state: `h`, or `(h, c)` for an LSTM, each `[layers*directions, B, width]`. Zeros by
                default.
            lengths: Integers `[B]`; later steps are skipped. Concrete values outside 0..T raise,
                and traced ones are clamped.
            mask: Booleans shaped like `x` less its last axis; False skips the step.
            resets: Booleans shaped like `mask`; True starts a new episode at that step. In both
                directions each episode gets the outputs that it would get alone.
            time_major: Whether time is the first axis of `x`, `y`, `mask` and `resets`.
            dropout: The rate of dropout between layers, in [0, 1). It may be traced.
            recurrent_dropout: The rate of dropout on `h` as it enters `w_hh`, with one mask for
                each row, layer and direction, the same at every step.
            key: The key for dropout. It gives the same mask on every implementation.
            all_states: Whether to return the state after every step, each part
                `[layers*directions, T, B, width]` in either layout.
            precision: As in `jnp.dot`, for derivatives too.
            implementation: None for the fastest that can serve, which on a GPU takes a trial; or
                `"reference"`, `"cpu"`, `"cuda"`, `"cudnn"` or `"miopen"`.

        Returns:
            `y`, laid out like `x` with the directions joined on the last axis, in the promoted
            type of `x` and the weights; and the final state, in the type of the state passed.

        Raises:
            UnsupportedError: The named implementation cannot serve the call.
        """
        arguments = self._checked(
            x,
            state,
            lengths=lengths,
            mask=mask,
            resets=resets,
            time_major=time_major,
            dropout=dropout,
            recurrent_dropout=recurrent_dropout,
            key=key,
            all_states=all_states,
            precision=precision,
        )
        return run(arguments, implementation)

    def step(
        self,
        x: Any,
        state: Any = None,
        *,
        resets: Any = None,
        precision: jax.lax.PrecisionLike = None,
    ) -> tuple[jax.Array, Any]:
        """Runs one step of a network that reads only forwards, as for acting or decoding.

        Args:
            x: `[B, I]`, or `[I]` with no B axis anywhere.
            state: As in a call.
            resets: Booleans `[B]`; True zeroes that row's state before it is read.
            precision: As in `jnp.dot`.

        Returns:
            `y`, shaped `[B, width]`, and the new state.
        """
        return run(self._checked(x, state, one_step=True, resets=resets, precision=precision))

    def _checked(self, x: Any, state: Any, **arguments: Any) -> Arguments:
        own: dict[str, Any] = {"reverse": self.reverse, "repeat_on_skip": self.repeat_on_skip}
        return check_arguments(cell_of(self), self.layers, x, state, **own, **arguments)

    def explain(
        self, x: Any, state: Any = None, *, implementation: str | None = None, **arguments: Any
    ) -> Explanation:
        """Says which implementation the call with these arguments would use, and runs nothing.

        The result has `.implementation`, and prints why the others were passed over. On a GPU it
        also prints the trial's errors and times, or says that the first call will run one.
        """
        checked = self._checked(x, state, **arguments)
        return explain(checked.case(), checked.placed(), implementation)

    def initial_state(self, batch_size: int | None = None, dtype: DTypeLike | None = None) -> Any:
        """Returns the zero state, as for the first carry of a `lax.scan` over chunks.

        Args:
            batch_size: B; None for one sequence, with no B axis.
            dtype: By default the weights' type. A float32 state streams a 16-bit network without
                loss.
        """
        layers, sizes = checked_layers(self)
        if dtype is None:
            dtype = promoted_type(leaf.dtype for leaf in jax.tree.leaves(layers))
        shape = [sizes.layers * sizes.directions]
        if batch_size is not None:
            symbolic = jax.export.is_symbolic_dim(batch_size)
            shape.append(batch_size if symbolic else as_size("batch_size", batch_size, 2**31, 0))
        dtype, widths = as_float_type("dtype", dtype), sizes.state_widths(cell_of(self))
        return _as_public(tuple(jnp.zeros((*shape, width), dtype) for width in widths))

    # Pickle refuses most of JAX's own functions, which are wrappers, so they go by their names.
    def __getstate__(self) -> dict[str, Any]:
        return {field: _path_in_jax(value) or value for field, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for field, value in state.items():
            is_path = isinstance(value, str) and ":" in value
            object.__setattr__(self, field, pkgutil.resolve_name(value) if is_path else value)

    def __repr__(self) -> str:
        try:
            layers, sizes = checked_layers(self)
        except (TypeError, ValueError):  # stacked or dummy leaves
            shown: dict[str, Any] = {"layers": self.layers}
        else:
            first = present(layers[0][0])
            shown = {"input_size": sizes.input, "hidden_size": sizes.hidden}
            shown |= {"num_layers": sizes.layers} if sizes.layers > 1 else {}
            shown |= {"bidirectional": True} if sizes.directions == 2 else {}
            shown |= {} if {"b_ih", "b_hh"} & first.keys() else {"bias": False}
            shown |= {"proj_size": sizes.output} if "w_proj" in first else {}
            shown |= {"peepholes": True} if "peepholes" in first else {}
            shown["dtype"] = str(first.get("w_ih", first["w_hh"]).dtype)
        for field in dataclasses.fields(self)[1:]:
            if (value := getattr(self, field.name)) != field.default:
                shown[field.name] = getattr(value, "__name__", value)
        return f"{type(self).__name__}({', '.join(f'{k}={v}' for k, v in shown.items())})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LSTM(Network):
    """A stack of long short-term memory layers::

        i, f, g, o = split(x @ w_ih + b_ih + h @ w_hh + b_hh)
        c = σ(f) * c + σ(i) * tanh(g)
        h = σ(o) * tanh(c)            # then `@ w_proj`, if there is one

    `gate_activation` replaces σ, and `activation` both uses of tanh.

    Example:
        >>> lstm = jaxrnn.LSTM.init(jax.random.key(0), input_size=12, hidden_size=64)
        >>> y, (h, c) = lstm(jnp.ones((8, 20, 12)))
    """

    _cell_class = LSTMCell
    gate_activation: str | Activation = _option("sigmoid")

    @classmethod
    def init(
        cls,
        key: jax.Array,
        input_size: int,
        hidden_size: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        proj_size: int | None = None,
        peepholes: bool = False,
        forget_bias: float | None = None,
        **options: Any,
    ) -> Self:
        """Returns a random LSTM. It takes the other networks' arguments, and three more.

        Args:
            proj_size: P, the width to which `w_proj` takes `h`; None for no projection.
            peepholes: Whether the gates also see `c`.
            forget_bias: The forget gate's whole bias, in place of a random one.
        """
        sizes = input_size, hidden_size, num_layers, bidirectional
        shapes = weight_shapes(cls, *sizes, bias, proj_size, peepholes)
        network = cls._draw(key, shapes, dtype, options)
        if forget_bias is None:
            return network
        value = as_array("forget_bias", forget_bias)
        if value.shape or value.dtype.kind in "bc":
            raise TypeError(f"forget_bias must be None or one real number, got {forget_bias!r}")
        if not bias:
            raise ValueError("forget_bias needs bias=True")
        gate = slice(hidden_size, 2 * hidden_size)

        def biased(w: Weights) -> Weights:
            b_ih = w.b_ih.at[gate].set(jnp.asarray(value, w.b_ih.dtype))
            return dataclasses.replace(w, b_ih=b_ih, b_hh=w.b_hh.at[gate].set(0))

        layers = tuple(tuple(map(biased, layer)) for layer in network.layers)
        return dataclasses.replace(network, layers=layers)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GRU(Network):
    """A stack of gated recurrent unit layers::

        x_r, x_z, x_n = split(x @ w_ih + b_ih)
        h_r, h_z, h_n = split(h @ w_hh + b_hh)
        r, z = σ(x_r + h_r), σ(x_z + h_z)
        h = (1 - z) * tanh(x_n + r * h_n) + z * h

    `gate_activation` replaces σ, and `activation` tanh. With `reset_after=False` the candidate is
    `tanh(x_n + (r * h) @ w_hn + b_hn)`, as in Haiku and ONNX's default.

    Example:
        >>> gru = jaxrnn.GRU.init(jax.random.key(0), input_size=12, hidden_size=64)
        >>> y, h = gru(jnp.ones((8, 20, 12)))
    """

    _cell_class = GRUCell
    gate_activation: str | Activation = _option("sigmoid")
    reset_after: bool = _option(True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SimpleRNN(Network):
    """A stack of Elman layers: `h = activation(x @ w_ih + b_ih + h @ w_hh + b_hh)`.

    Example:
        >>> rnn = jaxrnn.SimpleRNN.init(jax.random.key(0), 12, 64, activation="relu")
        >>> y, h = rnn(jnp.ones((8, 20, 12)))
    """

    _cell_class = TanhCell


def run(arguments: Arguments, implementation: str | None = None) -> tuple[jax.Array, Any]:
    """Chooses a back end for checked arguments, runs the call, and returns `(y, state)`."""
    case, notes = arguments.case(), settings.notes.value
    chosen = choose(case, arguments.placed(), implementation, may_trial=notes is None)
    with contextlib.nullcontext() if notes is None else notes.marking(chosen):
        y, final = execute(arguments, chosen.choice)
    return y, _as_public(final)


def cell_of(network: Network) -> Cell:
    """Returns the network's cell, after checking its options."""
    clip = network.gate_clip
    if clip is not None:
        if isinstance(clip, bool) or not isinstance(clip, numbers.Real):
            raise TypeError(f"gate_clip must be None or a Python number, got {clip!r}")
        if not clip > 0:
            raise ValueError(f"gate_clip must be above 0, got {clip}")
    cell_class, activation = network._cell_class, as_activation("activation", network.activation)
    if cell_class is TanhCell and activation is jax.nn.relu:
        cell_class, activation = ReluCell, jax.nn.tanh
    gate = as_activation("gate_activation", getattr(network, "gate_activation", "sigmoid"))
    return cell_class(
        activation=None if activation is jax.nn.tanh else activation,
        gate_activation=None if gate is jax.nn.sigmoid else gate,
        gate_clip=None if clip is None else float(clip),
        reset_before=not check_flag("reset_after", getattr(network, "reset_after", True)),
    )


def as_activation(name: str, activation: Any) -> Activation:
    """Returns the function for an option, which may be a name in `jax.nn` or a function."""
    function = getattr(jax.nn, activation, None) if isinstance(activation, str) else activation
    if not callable(function):
        error = ValueError if isinstance(activation, str) else TypeError
        raise error(f"{name} must be a name in jax.nn or a function, got {activation!r}")
    return function


def checked_layers(network: Network) -> tuple[Layers, Sizes]:
    """Returns the network's layers and sizes, after checking its options and shapes."""
    return check_network(cell_of(network), network.reverse, network.layers)


def weight_shapes(
    network_class: type[Network],
    input_size: int,
    hidden_size: int,
    num_layers: int,
    bidirectional: bool,
    bias: bool,
    proj_size: int | None = None,
    peepholes: bool = False,
) -> Shapes:
    """Returns for each layer and direction the shape of each weight that is present."""
    hidden = as_size("hidden_size", hidden_size, _WIDEST)
    output = hidden if proj_size is None else as_size("proj_size", proj_size, _WIDEST)
    columns = network_class._cell_class.gates * hidden
    directions = 2 if check_flag("bidirectional", bidirectional) else 1
    shared: dict[str, tuple[int, ...]] = {"w_hh": (output, columns)}
    if check_flag("bias", bias):
        shared |= {"b_ih": (columns,), "b_hh": (columns,)}
    if proj_size is not None:
        shared["w_proj"] = (hidden, output)
    if check_flag("peepholes", peepholes):
        shared["peepholes"] = (3, hidden)
    later_inputs = [directions * output] * (as_size("num_layers", num_layers, _DEEPEST) - 1)
    return [
        [{"w_ih": (inputs, columns)} | shared] * directions
        for inputs in [as_size("input_size", input_size, _LARGEST_INPUT), *later_inputs]
    ]


def _path_in_jax(value: Any) -> str | None:
    """Returns a path such as "jax.nn:relu" for a public function of JAX, and otherwise None."""
    name = getattr(value, "__name__", None)
    for module in (jax.nn, jnp, jax.lax):
        if isinstance(name, str) and vars(module).get(name) is value:
            return f"{module.__name__}:{name}"
    return None


def _as_public(state: State) -> Any:
    """Returns the state as users get it: `(h, c)` for an LSTM, and otherwise `h` alone."""
    return state if len(state) == 2 else state[0]
