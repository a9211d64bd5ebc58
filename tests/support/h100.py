"""Compiles for the stand-in's four H100s, with NVIDIA's real compilers, and reads the programs.

Nothing can run, so nothing is autotuned: on a GPU, cuBLAS may take a product that is Triton's here.
"""

import math
import re
from typing import NamedTuple

import jax

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)", re.M)
_NO_WORK = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def bytes(self):
        return self.size * (1 if self.dtype == "pred" else int(re.sub(r"\D", "", self.dtype)) // 8)

    def __repr__(self):
        return f"{self.dtype}{list(self.shape)}"


class Launch(NamedTuple):
    """Its kind is a custom call of ours, "product", or "pass" for any other work on memory."""

    name: str
    kind: str
    reads: list[Array]
    writes: list[Array]
    factors: list[Array]  # of a product, as they are multiplied


def compiled(function, network, x, devices=1):
    """For shapes alone. `x` is time-major, and its batch is spread over the devices."""
    mesh = jax.sharding.Mesh(jax.devices("cuda")[:devices], ("batch",))

    def placed(array, *spec):
        return array.update(sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    arguments = jax.tree.map(placed, network), placed(x, None, "batch")
    return jax.jit(function).lower(*arguments).compile({"xla_gpu_autotune_level": 0})


def opcodes(program):
    """Those of every computation. The two halves of an asynchronous one count as it."""
    found = _INSTRUCTION.findall(program.as_text())
    return {re.sub(r"-(start|done)$", "", opcode) for _, _, opcode, *_ in found}


def launches(program):
    """What the entry computation runs, in order."""
    text = program.as_text()
    bodies = dict(re.findall(r"^(ENTRY|%\S+) .*\{\n((?: .*\n)*)", text, re.M))
    results = {name: _arrays(types) for name, types, *_ in _INSTRUCTION.findall(text)}

    def arrays_of(operands):
        names = dict.fromkeys(re.findall(r"%([\w.-]+)", operands))
        return [array for name in names for array in results[name]]

    def factors_of(opcode, operands, attributes):
        if opcode == "dot" or "__cublas" in attributes:
            return arrays_of(operands)[:2]
        callees = re.findall(r"calls=(%[\w.-]+)", attributes)
        inner = (row for callee in callees for row in _INSTRUCTION.findall(bodies[callee]))
        return [factor for row in inner for factor in factors_of(*row[2:])]

    found = []
    for name, _, opcode, operands, attributes in _INSTRUCTION.findall(bodies["ENTRY"]):
        if opcode not in _NO_WORK:
            ours = re.search(r'custom_call_target="jaxrnn_(\w+?)_v\d', attributes)
            factors = factors_of(opcode, operands, attributes)
            kind = ours[1] if ours else "product" if factors else "pass"
            found.append(Launch(name, kind, arrays_of(operands), results[name], factors))
    return found


def _arrays(types):
    found = re.findall(r"(\w+)\[([\d,]*)\]", types)
    return [Array(dtype, tuple(map(int, re.findall(r"\d+", shape)))) for dtype, shape in found]
