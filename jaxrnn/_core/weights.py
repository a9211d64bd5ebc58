"""Defines `Weights`, and checks the shapes in a whole stack of layers."""

import dataclasses
from typing import Any, NamedTuple, TypeAlias

import jax

from jaxrnn._core.arrays import as_float_array, check_shape
from jaxrnn._core.cell import Cell

# Only some cells can have these weights. A cell that has one is a variant, which our kernels for
# the standard cells cannot run.
OPTIONAL = ("w_proj", "peepholes")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Weights:
    """The weights of one direction of one layer, with G gates of H units.

    Gates lie side by side in PyTorch's and cuDNN's order: i, f, g, o for an LSTM and r, z, n
    for a GRU.

    Attributes:
        w_ih: `[input, G*H]`. In the first layer it may be None: `x` is then the input's part of
            the gates, `[..., directions*G*H]`.
        w_hh: `[H, G*H]`, or `[P, G*H]` with a projection.
        b_ih: `[G*H]` or None.
        b_hh: `[G*H]` or None.
        w_proj: `[H, P]` or None; LSTM only.
        peepholes: `[3, H]` for i, f and o, or None; LSTM only. The i and f peepholes see the
            previous `c`, and o's the new one.
    """

    w_ih: Any
    w_hh: Any
    b_ih: Any = None
    b_hh: Any = None
    _: dataclasses.KW_ONLY
    w_proj: Any = None
    peepholes: Any = None

    def __repr__(self) -> str:
        def brief(leaf: Any) -> str:
            is_array = hasattr(leaf, "shape") and hasattr(leaf, "dtype")
            return f"{leaf.dtype}{list(leaf.shape)}" if is_array else repr(leaf)

        return f"Weights({', '.join(f'{k}={brief(v)}' for k, v in present(self).items())})"


Layers: TypeAlias = tuple[tuple[Weights, ...], ...]


class Sizes(NamedTuple):
    """The sizes of a stack. `output` is the width of `h`: P with a projection, else H."""

    layers: int
    directions: int
    input: int
    hidden: int
    output: int

    def state_widths(self, cell: Cell) -> tuple[int, ...]:
        """Returns the width of each part of the cell's state: `h`, and then any `c`."""
        return (self.output, *[self.hidden] * (len(cell.states) - 1))


# A cache of the sizes of layers that have passed `check_layers`, by their shapes and types.
_sizes_cache: dict[tuple[Any, ...], Sizes] = {}
_MOST_CACHED = 256


def present(weights: Weights) -> dict[str, Any]:
    """Returns the fields that are not None, by name."""
    return {name: leaf for name, leaf in vars(weights).items() if leaf is not None}


def variants(cell: Cell, layers: Layers) -> tuple[str, ...]:
    """Returns the names of the options and weights that the standard cell lacks."""
    every = [weights for layer in layers for weights in layer]
    held = [name for name in OPTIONAL for w in every if getattr(w, name) is not None]
    return (*cell.options, *dict.fromkeys(held))


def check_layers(layers: Any, cell: Cell) -> tuple[Layers, Sizes]:
    """Checks every shape, and returns the layers with every leaf an array, and their sizes."""
    _check_structure(layers)
    # Every eager call comes here, nearly always with arrays like those of the call before.
    leaves = [leaf for layer in layers for weights in layer for leaf in vars(weights).values()]
    types = [(a.shape, a.dtype) if isinstance(a, jax.Array) else type(a) for a in leaves]
    signature = type(cell), len(layers), *types
    if signature in _sizes_cache:
        return layers, _sizes_cache[signature]

    has_w_ih = any(weights.w_ih is not None for weights in layers[0])
    checked = tuple(
        tuple(_as_arrays(f"layers[{n}][{d}]", w, n > 0 or has_w_ih) for d, w in enumerate(layer))
        for n, layer in enumerate(layers)
    )
    sizes = sizes_of(checked, cell.gates)
    for n, layer in enumerate(checked):
        inputs = sizes.directions * sizes.output if n else sizes.input
        for d, weights in enumerate(layer):
            _check_shapes(f"layers[{n}][{d}]", weights, cell, sizes._replace(input=inputs))
    if len(_sizes_cache) < _MOST_CACHED and all(
        isinstance(leaf, jax.Array | None) for leaf in leaves
    ):
        _sizes_cache[signature] = sizes
    return checked, sizes


def _check_structure(layers: Any) -> None:
    """Raises unless `layers` is a tuple of tuples, all of one `Weights` or all of two."""
    if not isinstance(layers, tuple) or not all(
        isinstance(layer, tuple) and all(isinstance(weights, Weights) for weights in layer)
        for layer in layers
    ):
        raise TypeError(
            "layers must be a sequence of layers, each a sequence of one or two Weights, "
            f"such as [[Weights(...)]]; got {layers!r}"
        )
    directions = [len(layer) for layer in layers]
    if set(directions) not in ({1}, {2}):
        raise ValueError(
            "layers must hold at least one layer, all with one direction or all with two; "
            f"got {directions} directions"
        )


def _as_arrays(path: str, weights: Weights, needs_w_ih: bool) -> Weights:
    leaves = dict.fromkeys(("w_ih", "w_hh") if needs_w_ih else ("w_hh",)) | present(weights)
    arrays = {name: as_float_array(f"{path}.{name}", leaf) for name, leaf in leaves.items()}
    return Weights(arrays.pop("w_ih", None), **arrays)


def sizes_of(layers: Layers, gates: int) -> Sizes:
    """Returns the sizes that the first layer's weights imply, for a cell with so many gates."""
    first = layers[0][0]
    name, rows = ("w_hh", "H") if first.w_ih is None else ("w_ih", "input")
    shape = tuple(getattr(first, name).shape)
    if len(shape) != 2 or 0 in shape or shape[1] % gates:
        raise ValueError(
            f"layers[0][0].{name} must have shape [{rows}, {gates}*H], neither empty, got {shape}"
        )
    hidden = output = shape[1] // gates
    if first.w_proj is not None:
        if first.w_proj.ndim != 2 or 0 in first.w_proj.shape:
            raise ValueError(
                f"layers[0][0].w_proj must have shape [H, P], neither empty, "
                f"got {first.w_proj.shape}"
            )
        output = first.w_proj.shape[1]
    inputs = len(layers[0]) * shape[1] if first.w_ih is None else shape[0]
    return Sizes(len(layers), len(layers[0]), inputs, hidden, output)


def _check_shapes(path: str, weights: Weights, cell: Cell, sizes: Sizes) -> None:
    """Raises unless each weight has the shape that `sizes` implies, and suits the cell."""
    gates = cell.gates
    columns, label = gates * sizes.hidden, f"{gates}*H" if gates > 1 else "H"
    expected = {
        "w_ih": ((sizes.input, columns), f"[input, {label}]"),
        "w_hh": ((sizes.output, columns), f"[{'H' if weights.w_proj is None else 'P'}, {label}]"),
        "b_ih": ((columns,), f"[{label}]"),
        "b_hh": ((columns,), f"[{label}]"),
        "w_proj": ((sizes.hidden, sizes.output), "[H, P]"),
        "peepholes": ((3, sizes.hidden), "[3, H]"),
    }
    if weights.w_proj is None and sizes.output != sizes.hidden:
        raise ValueError(f"{path}.w_proj must have shape {expected['w_proj'][0]}, got None")
    if getattr(weights.w_ih, "ndim", 0) == 2 and weights.w_ih.shape[1] != columns:
        raise ValueError(
            f"{path}.w_ih must have shape [input, {label}] = {expected['w_ih'][0]}, got "
            f"{tuple(weights.w_ih.shape)}: all layers and directions share H = {sizes.hidden}. "
            "For layers of different widths, call one network after another"
        )
    for name, leaf in present(weights).items():
        if name in OPTIONAL and name not in cell.optional_weights:
            raise ValueError(f"{path}.{name} must be None: only an LSTM has it")
        check_shape(f"{path}.{name}", leaf, *expected[name])
