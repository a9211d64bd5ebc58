"""Translates a kernel's instructions, one at a time, into C statements."""

import re
from typing import NamedTuple

from . import values
from .values import PAIRS, bits_of, decode, encode, integer_type

# They order memory or launches, and the stand-in runs one thread at a time.
_NOTHING_TO_DO = ("fence", "griddepcontrol", "membar", "prefetch")
_SPECIAL_REGISTERS = {
    "%laneid": "(thread%32)",
    "%tid.x": "(thread%dimensions.block[0])",
    "%tid.y": "(thread/dimensions.block[0]%dimensions.block[1])",
    "%tid.z": "(thread/dimensions.block[0]/dimensions.block[1])",
}
for _n, _axis in enumerate("xyz"):
    _SPECIAL_REGISTERS[f"%ntid.{_axis}"] = f"dimensions.block[{_n}]"
    _SPECIAL_REGISTERS[f"%nctaid.{_axis}"] = f"dimensions.grid[{_n}]"
    _SPECIAL_REGISTERS[f"%ctaid.{_axis}"] = f"block_index[{_n}]"


def identifier(name):
    return re.sub(r"\W", "_", name)


class Instruction(NamedTuple):
    """For `add.rn.f32 %f3, %f1, %f2`, the opcode is `add` and the modifiers are the rest."""

    opcode: str
    modifiers: list[str]
    operands: list[str]

    @classmethod
    def parse(cls, text):
        name, _, rest = text.partition(" ")
        opcode, *modifiers = name.split(".")
        operands = re.findall(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s]+", rest)
        return cls(opcode, modifiers, operands)

    @property
    def types(self):
        return [modifier for modifier in self.modifiers if modifier in values.TYPES]

    @property
    def type(self):
        return self.types[-1]


def _elements(operand):
    """Returns the registers of a vector such as `{%r1, %r2}`, or the one register."""
    return [element.strip() for element in operand.strip("{}()").split(",")]


class Translator:
    """Collects the registers and the pauses of one kernel while it translates.

    The method `_<opcode>` translates that instruction. All the others are arithmetic.
    """

    def __init__(self, addresses):
        self.addresses = dict(addresses)  # the C expression for each variable and parameter
        self.registers = set()
        self.pauses = 0

    def statement(self, text):
        guard, text = re.fullmatch(r"(?:@(\S+) )?(.*)", " ".join(text.split())).groups()
        instruction = Instruction.parse(text)
        if instruction.opcode in _NOTHING_TO_DO:
            return ""
        try:
            rule = getattr(self, f"_{instruction.opcode}", self.arithmetic)
            code = rule(instruction, *instruction.operands)
        except (LookupError, TypeError):  # Many such lie on paths that no test takes.
            code = f'unsupported("{text}");'
        return f"if({self.value(guard, 'pred')}){{{code}}}" if guard else code

    def bits(self, operand):
        """Returns the C expression for an operand's bits, which for a register can be assigned."""
        if operand.startswith("!"):
            return f"(~{self.bits(operand[1:])})"
        if known := self.addresses.get(operand) or _SPECIAL_REGISTERS.get(operand):
            return known
        if re.fullmatch(r"0[fd][0-9a-f]{8,}", operand, re.I):  # a float, given by its bits
            return f"0x{operand[2:]}ULL"
        if re.match(r"-?\d", operand):
            return f"({operand.removesuffix('U')}ULL)"
        self.registers.add(name := f"r{identifier(operand)}")
        return f"own->{name}"

    def value(self, operand, type):
        return decode(self.bits(operand), type)

    def assign(self, operand, type, value):
        return f"{self.bits(operand)}={encode(value, type)};"

    def halves(self, operand, type):
        """Returns the low and the high value of a pair of 16-bit floats."""
        bits = self.bits(operand)
        return [decode(f"({bits}>>{shift}&65535)", type.removesuffix("x2")) for shift in (0, 16)]

    def assign_halves(self, operand, type, low, high):
        half = type.removesuffix("x2")
        return f"{self.bits(operand)}={encode(low, half)}|{encode(high, half)}<<16;"

    def pointer(self, instruction, address):
        """Declares `at`. An address in shared memory is an offset, and any other is the host's."""
        terms = address.strip("[]").split("+")
        total = f"({'+'.join(self.bits(term.strip()) for term in terms)})"
        if any(modifier.startswith("shared") for modifier in instruction.modifiers):
            total = f"(shared_memory+(u32){total})"
        return f"{integer_type(instruction.type)}*at=(void*){total};"

    def pause(self, until):
        self.pauses += 1
        return f"own->resume_at={self.pauses};return {until};resume_{self.pauses}:;"

    def arithmetic(self, instruction, result, *operands):
        opcode, modifiers, type = instruction.opcode, instruction.modifiers, instruction.type
        if type in PAIRS:
            lanes = zip(*(self.halves(operand, type) for operand in operands), strict=True)
            halves = [values.calculate(opcode, modifiers, type[:-2], *lane) for lane in lanes]
            return self.assign_halves(result, type, *halves)
        result_type = f"{type[0]}{2 * bits_of(type)}" if "wide" in modifiers else type
        types = type, "u32" if opcode in ("shl", "shr") else type, result_type
        inputs = map(self.value, operands, types)
        return self.assign(result, result_type, values.calculate(opcode, modifiers, type, *inputs))

    def _ret(self, instruction):
        return "return kEnded;"

    _exit = _ret

    def _bra(self, instruction, label):
        return f"goto {identifier(label)};"

    def _call(self, instruction, *operands):
        """Its operands are a list with the result, if there is one, the name and the arguments."""
        (name,) = (operand for operand in operands if not operand.startswith("("))
        lists = (operand for operand in operands if operand != name)
        places = (f"(void*){self.addresses[e]}" for each in lists for e in _elements(each) if e)
        return f"function_{identifier(name)}(thread,(const void*[]){{{','.join(places)}}});"

    def _bar(self, instruction, _):
        return self.pause("kWaitsForWarp" if "warp" in instruction.modifiers else "kWaitsForBlock")

    _barrier = _bar

    def _shfl(self, instruction, results, source, distance, _clamp, _mask):
        """Every lane posts its value, and reads another's once the whole warp has done so."""
        result, *found = results.split("|")
        sign = {"down": "+", "up": "-", "bfly": "^", "idx": "*0+31&"}[instruction.modifiers[1]]
        return (
            f"shuffled[thread]={self.bits(source)};{self.pause('kWaitsForWarp')}"
            f"{{u32 lane=thread%32{sign}{self.bits(distance)};"
            f"{self.bits(result)}=shuffled[lane<32?thread/32*32+lane:thread];"
            f"{''.join(self.assign(flag, 'pred', 'lane<32') for flag in found)}}}"
            f"{self.pause('kWaitsForWarp')}"
        )

    def _ld(self, instruction, results, address):
        loads = (f"{self.bits(result)}=at[{n}];" for n, result in enumerate(_elements(results)))
        return f"{{{self.pointer(instruction, address)}{''.join(loads)}}}"

    def _st(self, instruction, address, sources):
        stores = (f"at[{n}]={self.bits(source)};" for n, source in enumerate(_elements(sources)))
        return f"{{{self.pointer(instruction, address)}{''.join(stores)}}}"

    def _atom(self, instruction, result, address, operand, replacement=None):
        type, modifiers = instruction.type, instruction.modifiers
        old, given = decode("old", type), self.value(operand, type)
        if "cas" in modifiers:
            new = f"({old}=={given}?{self.bits(replacement)}:old)"
        elif "exch" in modifiers:
            new = self.bits(operand)
        else:
            opcode = [m for m in modifiers if m in ("add", "min", "max", "and", "or", "xor")][-1]
            new = encode(values.calculate(opcode, (), type, old, given), type)
        swap = f"u64 old=*at;*at={new};{self.bits(result)}=old;"
        return f"{{{self.pointer(instruction, address)}{swap}}}"

    def _red(self, instruction, address, operand):
        return self._atom(instruction, "_", address, operand)

    def _cvta(self, instruction, result, address):
        sign = "-" if "to" in instruction.modifiers else "+"
        base = "(u64)shared_memory" if "shared" in instruction.modifiers else 0
        return f"{self.bits(result)}={self.bits(address)}{sign}{base};"

    def _mov(self, instruction, results, sources):
        """With a vector on either side, it splits a register or joins several."""

        def fields(operand):
            elements = _elements(operand)
            width = bits_of(instruction.type) // len(elements)
            return [(self.bits(e), n * width, f"{2**width - 1}ULL") for n, e in enumerate(elements)]

        whole = "|".join(f"({bits}&{mask})<<{shift}" for bits, shift, mask in fields(sources))
        parts = "".join(f"{bits}=whole>>{shift}&{mask};" for bits, shift, mask in fields(results))
        return f"{{u64 whole={whole};{parts}}}"

    def _selp(self, instruction, result, if_true, if_false, condition):
        choice = f"{self.value(condition, 'pred')}?{self.bits(if_true)}:{self.bits(if_false)}"
        return f"{self.bits(result)}={choice};"

    def _cvt(self, instruction, result, *operands):
        target, source = instruction.types
        inputs = [self.value(operand, source) for operand in operands]
        if target in PAIRS:
            return self.assign_halves(result, target, *reversed(inputs))
        converted = values.convert(*inputs, source, target, instruction.modifiers)
        return self.assign(result, target, converted)

    def _setp(self, instruction, results, a, b):
        how, type, (first, *second) = instruction.modifiers[0], instruction.type, results.split("|")
        if type in PAIRS:
            lanes = zip(self.halves(a, type), self.halves(b, type), strict=True)
            outcomes = [values.compare(how, *lane) for lane in lanes]
        else:
            holds = values.compare(how, self.value(a, type), self.value(b, type))
            outcomes = [holds, f"!{holds}"]
        pairs = zip((first, *second), outcomes, strict=False)
        return "".join(self.assign(flag, "pred", outcome) for flag, outcome in pairs)

    def _shf(self, instruction, result, low, high, distance):
        """Shifts two registers as one, and keeps the half that the bits move into."""
        n = self.value(distance, "u32")
        n = f"({n}&31)" if "wrap" in instruction.modifiers else f"({n}<32?{n}:32)"
        both = f"((u64){self.value(high, 'u32')}<<32|{self.value(low, 'u32')})"
        shifted = f"{both}<<{n}>>32" if "l" in instruction.modifiers else f"{both}>>{n}"
        return self.assign(result, "u32", shifted)

    def _bfe(self, instruction, result, source, start, length):
        """Moves the field to the top and back down, which extends its sign if it has one."""
        start, length, type = self.bits(start), self.bits(length), instruction.type
        at_top = f"({integer_type(type, 64)})({self.bits(source)}<<(64-{start}-{length}))"
        return self.assign(result, type, f"{at_top}>>(64-{length})")

    def _bfi(self, instruction, result, field, source, start, length):
        start = self.bits(start)
        mask = f"(((1ULL<<{self.bits(length)})-1)<<{start})"
        merged = f"{self.bits(source)}&~{mask}|{self.bits(field)}<<{start}&{mask}"
        return self.assign(result, instruction.type, merged)

    def _prmt(self, instruction, result, *operands):
        return f"{self.bits(result)}=permute({','.join(map(self.bits, operands))});"
