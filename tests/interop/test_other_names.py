"""Paddle's and Equinox's parameters, under the keys that those libraries write."""

import numpy as np
import pytest
from cases import assert_close, case

from jaxrnn.interop import from_torch

# From Paddle 3.3.1's `LSTM(4, 7, 2, "bidirect", proj_size=3, bias_ih_attr=False).state_dict()`:
# each flat name, and the key under which the same tensor comes again.
SLIPPED = {
    "weight_ih_l0": "0.cell_fw.weight_ih",
    "weight_hh_l0": "0.cell_fw.weight_hh",
    "bias_hh_l0": "0.cell_fw.bias_ih",
    "weight_ih_l0_reverse": "0.cell_fw.bias_hh",
    "weight_hh_l0_reverse": "0.cell_fw.weight_ho",
    "bias_hh_l0_reverse": "0.cell_bw.weight_ih",
    "weight_ih_l1": "0.cell_bw.weight_hh",
    "weight_hh_l1": "0.cell_bw.bias_ih",
    "bias_hh_l1": "0.cell_bw.bias_hh",
    "weight_ih_l1_reverse": "0.cell_bw.weight_ho",
    "weight_hh_l1_reverse": "1.cell_fw.weight_ih",
    "bias_hh_l1_reverse": "1.cell_fw.weight_hh",
}
# And from `LSTM(4, 7, proj_size=3)`, whose projection has no flat name.
PLAIN = {f"{k}_l0": f"0.cell.{k}" for k in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")}


def as_paddle(weights, flat, cells):
    source = {}
    for name, array in weights.items():
        kind, place = name.split("_l")
        key = f"{place[0]}.{cells['reverse' in place]}.{kind.replace('hr', 'ho')}"
        source[key] = array.T if kind == "weight_hr" else array
    names = {"StructuredToParameterName@@": {"weight_ih_l0": "lstm_cell_0.w_0"}}  # in its files
    return {name: source[key] for name, key in flat.items()} | source | names


def test_paddles_cells_outrank_its_flat_names():
    c = case("lstm", proj=3, layers=2, directions=2)
    assert_close(from_torch(as_paddle(c.weights, SLIPPED, ["cell_fw", "cell_bw"])), c.rnn, 0)


def test_paddles_projection():
    c = case("lstm", proj=3)
    source = as_paddle(c.weights, PLAIN, ["cell"])
    assert_close(from_torch(source), c.rnn, 0)
    with pytest.raises(ValueError, match="bias_hh_l0 differs"):
        from_torch(source | {"bias_hh_l0": source["bias_hh_l0"] + 1})
    with pytest.raises(ValueError, match=r"try prefix='rnn\.'$"):
        from_torch({f"rnn.{key}": array for key, array in source.items() if "@" not in key})


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_equinoxs_biases(cell):
    c = case(cell)
    w = {name.removesuffix("_l0"): array for name, array in c.weights.items()}
    inner = w.pop("bias_hh")
    source = {"input_size": 4, "hidden_size": 7, "use_bias": True, "bias": w.pop("bias_ih") + inner}
    if cell == "gru":  # whose candidate has its inner bias apart
        source["bias"][14:] -= inner[14:]
        with pytest.raises(ValueError, match="bias_n"):
            from_torch(source | w)
        source["bias_n"] = inner[14:]
    assert_close(from_torch(source | w)(c.x, c.state), c.rnn(c.x, c.state))
    with pytest.raises(ValueError, match=r"'gain'"):
        from_torch(source | w | {"gain": np.ones(7)})
