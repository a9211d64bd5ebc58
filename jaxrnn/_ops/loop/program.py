"""Gives each instruction its stage and each node its memory, and writes the program's words.

lib/cpu/loop/program.h describes the stages and the format. Exported programs hold that format.
"""

import collections
import dataclasses
import enum
from collections.abc import Iterable
from typing import TypeAlias

from jaxrnn._ops.loop.addresses import Place
from jaxrnn._ops.loop.assembler import Assembler, Instruction, Node, Reach

CODES = (
    *("product", "product_transposed", "accumulate", "sum", "largest", "copy", "add", "sub", "mul"),
    *("div", "fma", "max", "min", "neg", "abs", "sign", "round", "lt", "le", "eq", "ne", "select"),
    *("sqrt", "logistic", "tanh", "exp", "expm1", "log", "log1p", "erf", "erfc", "sin", "cos"),
    *("atan2", "pow", "to_bfloat16", "to_float16", "to_float32"),
    *("dot", "sum_of_lines", "argmax", "lookup", "to_integer", "from_integer", "integer_add"),
    *("integer_sub", "integer_mul", "integer_div", "integer_and", "integer_xor", "integer_lt"),
    "integer_eq",
)
PRODUCTS = CODES[:3]
LINE_REDUCTIONS = ("sum", "largest", "dot", "argmax")
_NOT_ELEMENTWISE = (*PRODUCTS, *LINE_REDUCTIONS, "sum_of_lines", "lookup")
_ALIGNMENT = 16  # elements
_ABSENT = Place(-1, 0, 0)
Stage = enum.IntEnum("Stage", "OPENING AHEAD STEP BEHIND TOTALS CLOSING", start=0)
Storage = enum.IntEnum("Storage", "BLOCK ROW CHUNK", start=0)
Code: TypeAlias = list[tuple[Stage, Instruction]]


@dataclasses.dataclass(frozen=True)
class Program:
    reverse: bool
    scratch: list[tuple[Storage, int]]  # each buffer's kind and width
    code: Code  # whose places name buffers, and no longer nodes

    def words(self) -> tuple[int, ...]:
        """Returns the program as the integers that the custom call carries."""
        words = [int(self.reverse), len(self.scratch), len(self.code)]
        words += [int(word) for buffer in self.scratch for word in buffer]
        for stage, (code, count, places, depth) in self.code:
            words += [int(stage), CODES.index(code), count, depth]
            four_places = (*places, _ABSENT, _ABSENT)[:4]
            words += [word for place in four_places for word in place]
        return tuple(words)


def link(assembler: Assembler, reverse: bool) -> Program:
    """Returns the program for the nodes that an assembler has collected."""
    nodes = list(assembler.nodes)
    code = _without_needless_copies(nodes, _with_states_kept(nodes, _staged(assembler)))
    code = _with_states_updated_in_place(nodes, code)
    roles = "operand", "result"
    external = [n for role in roles for n, node in enumerate(nodes) if node.role == role]
    homes = {node: Place(buffer, 0) for buffer, node in enumerate(external)}
    scratch = _allocate(nodes, code, homes)
    return Program(reverse, scratch, [(stage, _moved(each, homes)) for stage, each in code])


def _staged(assembler: Assembler) -> Code:
    """Returns the instructions that a result needs. Only a recurrent product stays in the step."""
    nodes = assembler.nodes
    sources = [node.sources for node in nodes]

    def upstream(wanted: Iterable[int]) -> set[int]:
        found = set(wanted)
        for n in reversed(range(len(nodes))):
            found |= sources[n] if n in found else set()
        return found

    recurrent = upstream(each.places[1].node for each in assembler.updates)
    needed = recurrent | upstream(n for n, node in enumerate(nodes) if node.role == "result")
    products = {n for n in needed if any(each.code in PRODUCTS for each in nodes[n].instructions)}
    ahead = upstream(n for n in products if nodes[n].reach < Reach.STATES)
    stages: dict[int, Stage] = {}
    for n in sorted(needed):
        if n in products and nodes[n].role == "result":
            stages[n] = Stage.TOTALS
        elif nodes[n].role == "computed" and nodes[n].reach == Reach.CONSTANTS:
            stages[n] = Stage.OPENING
        elif n in ahead:
            stages[n] = Stage.AHEAD
        elif n in products - recurrent or Stage.BEHIND in map(stages.get, sources[n]):
            stages[n] = Stage.BEHIND
        else:
            stages[n] = Stage.STEP

    # An output that only copies states goes first, so that the step may then overwrite them.
    def is_later(n: int) -> bool:
        return nodes[n].role != "result" or any(nodes[m].role != "state" for m in sources[n])

    code = [
        (stages[n], each) for n in sorted(stages, key=is_later) for each in nodes[n].instructions
    ]
    code += [(Stage.OPENING, each) for each in assembler.opening]
    code += [(Stage.STEP, each) for each in assembler.updates]
    code += [(Stage.CLOSING, each) for each in assembler.closing]
    return sorted(code, key=lambda staged: staged[0])


def _with_states_kept(nodes: list[Node], code: Code) -> Code:
    """Lets the stages after the step read copies of the states, which each step makes first."""
    late = (Stage.BEHIND, Stage.TOTALS)
    read = {place.node for stage, each in code if stage in late for place in each.places}
    copies, first = {}, []
    for n in sorted(n for n in read if nodes[n].role == "state"):
        copies[n] = Place(len(nodes), 0)
        nodes.append(Node("computed", nodes[n].width, Reach.STATES))
        first.append((Stage.STEP, Instruction("copy", nodes[n].width, (copies[n], Place(n, 0)))))
    rest = [(stage, _moved(each, copies) if stage in late else each) for stage, each in code]
    return sorted(first + rest, key=lambda staged: staged[0])


def _copies_whole_node(instruction: Instruction, nodes: list[Node]) -> bool:
    """Returns whether an instruction copies all of a node that is computed at each step."""
    source = instruction.places[1]
    node = nodes[source.node]
    is_one_line = instruction.code == "copy" and source.stride == instruction.depth == 1
    is_computed = node.role == "computed" and node.reach > Reach.CONSTANTS
    return is_one_line and is_computed and instruction.count == node.width


def _without_needless_copies(nodes: list[Node], code: Code) -> Code:
    """Computes a node that is copied whole in the place where its copy would be."""
    homes: dict[int, Place] = {}
    kept = []
    for stage, each in code:
        to, source = each.places[:2]
        is_free = source.node not in homes and nodes[to.node].role != "state"
        if is_free and _copies_whole_node(each, nodes):
            homes[source.node] = to
        else:
            kept.append((stage, each))
    for n, home in homes.items():
        while (further := homes.get(home.node)) is not None:
            home = Place(further.node, further.offset + home.offset)
        homes[n] = home
    return [(stage, _moved(each, homes)) for stage, each in kept]


def _with_states_updated_in_place(nodes: list[Node], code: Code) -> Code:
    """Computes a state's next value in the state itself, if nothing reads the old one any more."""
    for state in (n for n, node in enumerate(nodes) if node.role == "state"):
        writes = [n for n, (_, each) in enumerate(code) if each.places[0].node == state]
        updates = [n for n in writes if code[n][0] == Stage.STEP]
        if len(updates) != 1 or not _copies_whole_node(update := code[updates[0]][1], nodes):
            continue
        new, rest = update.places[1].node, code[: updates[0]] + code[updates[0] + 1 :]
        uses = [n for n, (_, each) in enumerate(rest) if any(p.node == new for p in each.places)]
        later = [each for stage, each in rest[uses[0] :] if stage == Stage.STEP]
        is_only_in_step = all(rest[n][0] == Stage.STEP for n in uses)
        if is_only_in_step and all(_may_share(each, new, state) for each in later):
            code = [(stage, _moved(each, {new: Place(state, 0)})) for stage, each in rest]
    return code


def _may_share(instruction: Instruction, written: int, read: int) -> bool:
    """Returns whether an instruction is right if one node is written over another.

    That is so if it does not read the other, or reads each element only to replace that element.
    """
    out, *operands = instruction.places
    reads = [place for place in operands if place.node == read]
    is_elementwise = out.node == written and instruction.code not in _NOT_ELEMENTWISE
    return all(is_elementwise and place[1:] == out[1:] for place in reads)


def _allocate(nodes: list[Node], code: Code, homes: dict[int, Place]) -> list[tuple[Storage, int]]:
    """Gives a home to each node that has none, and returns the scratch buffers."""
    # The kernel takes a few rows at a time through each run of instructions between products. A
    # node that only one run uses needs memory for only those rows: the block.
    runs: dict[int, set[tuple[Stage, int]]] = collections.defaultdict(set)
    last_use, run = {}, 0
    for index, (stage, each) in enumerate(code):
        is_product = each.code in PRODUCTS
        for place in each.places:
            runs[place.node] |= {(stage, run), (stage, run + is_product)}
            last_use[place.node] = index
        run += is_product

    block, scratch = len(homes), [(Storage.BLOCK, 1)]
    free: dict[int, list[int]] = collections.defaultdict(list)  # offsets in the block, by width
    for index, (_, each) in enumerate(code):
        used = dict.fromkeys(place.node for place in each.places)
        widths = {n: -(-nodes[n].width // _ALIGNMENT) * _ALIGNMENT for n in used}
        dying = [n for n in used if last_use[n] == index and len(runs[n]) == 1]
        for n in (n for n in used if n not in homes):
            reusable = [m for m in dying if m in homes and homes[m].node == block]
            reusable = [m for m in reusable if widths[m] == widths[n] and _may_share(each, n, m)]
            if len(runs[n]) > 1:
                stages = {stage for stage, _ in runs[n]}
                is_one_for_all_steps = stages == {Stage.STEP} or Stage.OPENING in stages
                homes[n] = Place(block + len(scratch), 0)
                scratch.append(
                    (Storage.ROW if is_one_for_all_steps else Storage.CHUNK, nodes[n].width)
                )
            elif reusable:  # which keeps a wide row within the first level of cache
                homes[n] = homes[reusable[0]]
                dying.remove(reusable[0])
            elif free[widths[n]]:
                homes[n] = Place(block, free[widths[n]].pop())
            else:
                end = scratch[0][1] // _ALIGNMENT * _ALIGNMENT
                homes[n], scratch[0] = Place(block, end), (Storage.BLOCK, end + widths[n])
        for n in (n for n in dying if homes[n].node == block):
            free[widths[n]].append(homes[n].offset)
    return scratch


def _moved(instruction: Instruction, homes: dict[int, Place]) -> Instruction:
    def moved(place: Place) -> Place:
        home = homes.get(place.node)
        return place._replace(node=home.node, offset=home.offset + place.offset) if home else place

    return instruction._replace(places=tuple(map(moved, instruction.places)))
