"""Gives each instruction its stage and each node its memory, and writes the program's words.

lib/cpu/loop/program.h describes the format. Exported programs hold it.
"""

import collections
import dataclasses
import enum
from collections.abc import Iterable

from jaxrnn._ops.loop.assembler import Assembler, Instruction, Node, Place

CODES = (
    *("product", "product_transposed", "accumulate", "sum", "largest", "copy", "add", "sub", "mul"),
    *("div", "fma", "max", "min", "neg", "abs", "sign", "round", "lt", "le", "eq", "ne", "select"),
    *("sqrt", "logistic", "tanh", "exp", "expm1", "log", "log1p", "erf", "erfc", "sin", "cos"),
    *("atan2", "pow", "to_bfloat16", "to_float16", "to_float32"),
)
PRODUCTS = CODES[:3]
_ALIGNMENT = 16  # elements
Stage = enum.IntEnum("Stage", "OPENING AHEAD STEP BEHIND TOTALS CLOSING", start=0)
Storage = enum.IntEnum("Storage", "BLOCK ROW CHUNK", start=0)
Code = list[tuple[Stage, Instruction]]


@dataclasses.dataclass(frozen=True)
class Program:
    reverse: bool
    scratch: list[tuple[Storage, int]]
    code: Code  # whose places name buffers

    def words(self) -> tuple[int, ...]:
        words = [int(self.reverse), len(self.scratch), len(self.code)]
        words += [int(word) for buffer in self.scratch for word in buffer]
        for stage, (code, count, places, depth) in self.code:
            words += [int(stage), CODES.index(code), count, depth]
            words += [word for place in (*places, *[(-1, 0, 0)] * 3)[:4] for word in place]
        return tuple(words)


def link(assembler: Assembler, reverse: bool) -> Program:
    nodes = list(assembler.nodes)
    code = _without_needless_copies(nodes, _with_states_kept(nodes, _staged(assembler)))
    kinds = "operand", "result"
    external = [n for kind in kinds for n, node in enumerate(nodes) if node.kind == kind]
    homes = {node: Place(buffer, 0) for buffer, node in enumerate(external)}
    scratch = _allocate(nodes, code, homes)
    return Program(reverse, scratch, [(stage, _moved(each, homes)) for stage, each in code])


def _staged(assembler: Assembler) -> Code:
    """The instructions that a result needs. A product leaves the step unless it is recurrent."""
    nodes = assembler.nodes
    sources = [node.sources for node in nodes]

    def upstream(wanted: Iterable[int]) -> set[int]:
        found = set(wanted)
        for n in reversed(range(len(nodes))):
            found |= sources[n] if n in found else set()
        return found

    recurrent = upstream(each.places[1].node for each in assembler.updates)
    needed = recurrent | upstream(n for n, node in enumerate(nodes) if node.kind == "result")
    products = {n for n in needed if any(each.code in PRODUCTS for each in nodes[n].instructions)}
    ahead = upstream(n for n in products if nodes[n].reach < 2)
    stages: dict[int, Stage] = {}
    for n in sorted(needed):
        if n in products and nodes[n].kind == "result":
            stages[n] = Stage.TOTALS
        elif n in ahead:
            stages[n] = Stage.AHEAD
        elif n in products - recurrent or Stage.BEHIND in map(stages.get, sources[n]):
            stages[n] = Stage.BEHIND
        else:
            stages[n] = Stage.STEP
    code = [(stage, each) for n, stage in stages.items() for each in nodes[n].instructions]
    code += [(Stage.OPENING, each) for each in assembler.opening]
    code += [(Stage.STEP, each) for each in assembler.updates]
    code += [(Stage.CLOSING, each) for each in assembler.closing]
    return sorted(code, key=lambda staged: staged[0])


def _with_states_kept(nodes: list[Node], code: Code) -> Code:
    """A later stage reads a copy of a state, which each step makes first."""
    late = (Stage.BEHIND, Stage.TOTALS)
    read = {place.node for stage, each in code if stage in late for place in each.places}
    copies, first = {}, []
    for n in sorted(n for n in read if nodes[n].kind == "state"):
        copies[n] = Place(len(nodes), 0)
        nodes.append(Node("computed", nodes[n].width, 2))
        first.append((Stage.STEP, Instruction("copy", nodes[n].width, (copies[n], Place(n, 0)))))
    rest = [(stage, _moved(each, copies) if stage in late else each) for stage, each in code]
    return sorted(first + rest, key=lambda staged: staged[0])


def _without_needless_copies(nodes: list[Node], code: Code) -> Code:
    """A node that is copied whole is computed where its copy would be."""
    homes: dict[int, Place] = {}
    kept = []
    for stage, each in code:
        to, source = each.places[:2]
        node = nodes[source.node]
        is_whole = each.code == "copy" and source.stride == 1 and each.count == node.width
        is_free = node.kind == "computed" and source.node not in homes
        if is_whole and is_free and nodes[to.node].kind != "state":
            homes[source.node] = to
        else:
            kept.append((stage, each))
    for n, home in homes.items():
        while (further := homes.get(home.node)) is not None:
            home = Place(further.node, further.offset + home.offset)
        homes[n] = home
    return [(stage, _moved(each, homes)) for stage, each in kept]


def _allocate(nodes: list[Node], code: Code, homes: dict[int, Place]) -> list[tuple[Storage, int]]:
    """Gives a home to each node that has none, and returns the scratch buffers."""
    # The kernel takes a few rows at a time through each run of instructions between products.
    runs: dict[int, set[tuple[Stage, int]]] = collections.defaultdict(set)
    last_use, run = {}, 0
    for index, (stage, each) in enumerate(code):
        is_product = each.code in PRODUCTS
        for place in each.places:
            runs[place.node] |= {(stage, run), (stage, run + is_product)}
            last_use[place.node] = index
        run += is_product

    first, scratch = len(homes), [(Storage.BLOCK, 1)]
    free: dict[int, list[int]] = collections.defaultdict(list)  # offsets in the block, by width
    for index, (_, each) in enumerate(code):
        used = dict.fromkeys(place.node for place in each.places)
        widths = {n: -(-nodes[n].width // _ALIGNMENT) * _ALIGNMENT for n in used}
        for n in (n for n in used if n not in homes):
            if len(runs[n]) > 1:
                stages = {stage for stage, _ in runs[n]}
                in_step = nodes[n].kind == "state" or stages == {Stage.STEP}
                homes[n] = Place(first + len(scratch), 0)
                scratch.append((Storage.ROW if in_step else Storage.CHUNK, nodes[n].width))
            elif free[widths[n]]:
                homes[n] = Place(first, free[widths[n]].pop())
            else:
                end = scratch[0][1] // _ALIGNMENT * _ALIGNMENT
                homes[n], scratch[0] = Place(first, end), (Storage.BLOCK, end + widths[n])
        for n in used:
            if last_use[n] == index and homes[n].node == first:
                free[widths[n]].append(homes[n].offset)
    return scratch


def _moved(instruction: Instruction, homes: dict[int, Place]) -> Instruction:
    def moved(place: Place) -> Place:
        home = homes.get(place.node)
        return Place(home.node, home.offset + place.offset, place.stride) if home else place

    return instruction._replace(places=tuple(map(moved, instruction.places)))
