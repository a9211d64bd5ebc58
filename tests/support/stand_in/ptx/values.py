"""C expressions for PTX's types and arithmetic. Each function takes and returns source text."""

import re

FLOATS = ("f16", "bf16", "f32", "f64")
PAIRS = ("f16x2", "bf16x2")
INTEGERS = tuple(f"{sign}{bits}" for sign in "usb" for bits in (8, 16, 32, 64))
TYPES = ("pred", *FLOATS, *PAIRS, *INTEGERS)

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_FUNCTIONS = {"ex2": "exp2", "lg2": "log2", "abs": "fabs"}
_FUNCTIONS |= {name: name for name in ("sqrt", "sin", "cos", "tanh", "fma")}
_ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}


def bits_of(type):
    return 8 if type == "pred" else 32 if type in PAIRS else int(re.sub(r"\D", "", type))


def integer_type(type, bits=None):
    """Returns the C integer type with the width and the sign of a PTX type."""
    return f"{'s' if type[0] == 's' else 'u'}{bits or bits_of(type)}"


def decode(bits, type):
    """Returns the value that a register's bits stand for. A 16-bit float becomes a `float`."""
    if type in FLOATS:
        return f"from_{type}({bits})"
    return f"(({bits})&1)" if type == "pred" else f"(({integer_type(type)})({bits}))"


def encode(value, type):
    """Returns the bits of a value, rounded or wrapped to the type."""
    return f"to_{type}({value})" if type in FLOATS else decode(value, type)


def convert(value, source, target, modifiers):
    for rounding in _ROUNDINGS.keys() & modifiers:
        value = f"__builtin_{_ROUNDINGS[rounding]}({value})"
    if target in FLOATS:
        return f"saturate({value})" if "sat" in modifiers else value
    if source not in FLOATS and "sat" not in modifiers:
        return value
    limit = f"((s128)1<<{bits_of(target) - (target[0] == 's')})"
    return f"clamp_to_integer({value},{f'-{limit}' if target[0] == 's' else 0},{limit}-1)"


def compare(how, a, b):
    """A comparison whose name ends in `u` also holds where either side is NaN."""
    has_nan = f"({a}!={a}||{b}!={b})"
    if how in ("nan", "num"):
        return has_nan if how == "nan" else f"!{has_nan}"
    ordered = f"{a}{_COMPARISONS[how[:2]]}{b}"
    return f"({has_nan}||{ordered})" if how.endswith("u") else f"(!{has_nan}&&{ordered})"


def calculate(opcode, modifiers, type, *values):
    """Raises `KeyError` for an operation that it does not know."""
    if type not in FLOATS:
        return _on_integers(opcode, modifiers, type, *values)
    result = _on_floats(opcode, modifiers, "" if type == "f64" else "f", *values)
    return f"saturate({result})" if "sat" in modifiers else result


def _on_floats(opcode, modifiers, suffix, a, b=None, c=None):
    arguments = ",".join(filter(None, (a, b, c)))
    if opcode in _OPERATORS:
        return f"({a}{_OPERATORS[opcode]}{b})"
    if opcode == "fma" and "rm" in modifiers:
        return f"fma_down({arguments})"
    if opcode in ("min", "max"):
        plain = f"__builtin_f{opcode}{suffix}({arguments})"
        return f"({compare('nan', a, b)}?{a}+{b}:{plain})" if "NaN" in modifiers else plain
    if opcode in _FUNCTIONS:
        return f"__builtin_{_FUNCTIONS[opcode]}{suffix}({arguments})"
    return {
        "neg": f"(-{a})",
        "rcp": f"(1/{a})",
        "rsqrt": f"(1/__builtin_sqrt{suffix}({a}))",
        "copysign": f"__builtin_copysign{suffix}({b},{a})",
    }[opcode]


def _on_integers(opcode, modifiers, type, a, b=None, c=None):
    if {"cc", "sat"} & set(modifiers):
        raise KeyError(opcode)
    if "relu" in modifiers:
        return _on_integers("max", (), type, _on_integers(opcode, (), type, a, b), "0")
    bits = bits_of(type)
    if opcode in ("mul", "mad"):
        product = f"(({integer_type(type, max(64, 2 * bits))}){a}*{b})"
        return f"(({product}>>{bits if 'hi' in modifiers else 0})+{c or 0})"
    if opcode in ("div", "rem"):  # a GPU does not trap on a zero divisor
        return f"({b}?{a}{'/' if opcode == 'div' else '%'}{b}:0)"
    if opcode in _OPERATORS:
        return f"({a}{_OPERATORS[opcode]}{b})"
    return {
        "neg": f"(-{a})",
        "not": f"(~{a})",
        "abs": f"({a}<0?-{a}:{a})",
        "min": f"({a}<{b}?{a}:{b})",
        "max": f"({a}>{b}?{a}:{b})",
        "popc": f"__builtin_popcountll({a})",
        "clz": f"({a}?__builtin_clzll({a})-{64 - bits}:{bits})",
        # A shift by the width or more moves every bit out, which C leaves undefined.
        "shl": f"((u32){b}<{bits}?(u64){a}<<{b}:0)",
        "shr": f"((u32){b}<{bits}?{a}>>{b}:{a}<0?-1:0)",
    }[opcode]
