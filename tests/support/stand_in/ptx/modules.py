"""Turns a module of PTX into a shared library.

For each kernel the library has `run_<name>` and `parameter_bytes_<name>`, and for each variable
`variable_<name>` and `bytes_<name>`. `libraries/kernels.cc` looks them up.
"""

import re
import subprocess
from pathlib import Path

from .instructions import Translator, identifier
from .values import bits_of

_IGNORED = re.compile(r"//.*|^\s*\.(loc|file|version|target|address_size)\b.*", re.M)
_VARIABLE = re.compile(
    r"\.(global|const|shared)\s+(?:\.align\s+\d+\s+)?\.(\w+)\s+([\w$]+)"
    r"(?:\[(\d*)\])?(?:\s*=\s*\{?([^;}]*)\}?)?;"
)
_ROUTINE = re.compile(
    r"\.(entry|func)\s+(?:\(([^)]*)\)\s*)?([\w$]+)\s*\(([^)]*)\)[^{;]*\{(.*?)^\}", re.S | re.M
)
_PARAMETER = re.compile(r"\.([usbf]\d+)\b[^,]*?([\w$]+)(?:\[(\d+)\])?\s*(?:,|$)")
_OWN_MEMORY = re.compile(r"\s\.(?:local|param)\s[^;]*?([\w$]+)(?:\[(\d+)\])?;")
_LABEL_OR_STATEMENT = re.compile(r"[\s{}]*(?:([\w$]+):(?!:)|([^;]*);)")
_SHARED_ALIGNMENT = 128


def compile_module(ptx_path, library_path):
    source = translate(Path(ptx_path).read_text())
    # Most kernels run a few times on small arrays, so optimising would cost more than it saves.
    options = "-O0 -w -fwrapv -fno-strict-aliasing -ffp-contract=off -shared -fPIC -pipe -x c -"
    runtime = Path(__file__).with_name("runtime.h")
    command = ["cc", "-include", runtime, *options.split(), "-o", library_path, "-lm"]
    subprocess.run(command, input=source, text=True, check=True)


def translate(ptx):
    ptx = _IGNORED.sub("", ptx)
    parts, addresses, shared_bytes = [], {}, 0
    for space, type, name, count, contents in _VARIABLE.findall(ptx):
        size = bits_of(type) // 8 * int(count or 1)
        if space == "shared":
            addresses[name] = f"{shared_bytes}ULL"
            shared_bytes += -(-size // _SHARED_ALIGNMENT) * _SHARED_ALIGNMENT
            continue
        own = identifier(name)
        addresses[name] = f"(u64)variable_{own}"
        parts.append(
            f"u{bits_of(type)} variable_{own}[{count or 1}] __attribute__((aligned(256)))"
            f"={{{contents or 0}}};const u64 bytes_{own}={size};"
        )
    routines = _ROUTINE.findall(ptx)
    functions = [name for kind, _, name, *_ in routines if kind == "func"]
    parts += [f"{_signature(name)};" for name in functions]
    for kind, result, name, parameters, body in routines:
        declared = _PARAMETER.findall(result) + _PARAMETER.findall(parameters)
        write = _kernel if kind == "entry" else _function
        parts.append(write(Translator(addresses), name, declared, body))
    return "\n".join(parts)


def _kernel(translator, name, parameters, body):
    fields, code = _translate_body(translator, parameters, body)
    sizes = "".join(f"{bits_of(type) // 8 * int(count or 1)}," for type, _, count in parameters)
    resumptions = (f"case {n}:goto resume_{n};" for n in range(1, translator.pauses + 1))
    name = identifier(name)
    # Threads that never pause run one after another, and so can share one set of registers.
    return f"""
        const int parameter_bytes_{name}[]={{{sizes}0}};
        static Pause thread_{name}(u32 thread,int is_starting){{
            static struct{{{fields}}}registers[{1024 if translator.pauses else 1}];
            register typeof(&*registers) own=registers+{"thread" if translator.pauses else 0};
            if(!is_starting)switch(own->resume_at){{{"".join(resumptions)}}}
            {code}
        }}
        void run_{name}(const void*const*given,const Dimensions*sizes){{
            run_grid(thread_{name},given,sizes);
        }}
    """


def _signature(name):
    """A function's parameters hide the kernel's. The first of them is its result, if it has one."""
    return f"static Pause function_{identifier(name)}(u32 thread,const void*const*parameters)"


def _function(translator, name, parameters, body):
    fields, code = _translate_body(translator, parameters, body)
    assert not translator.pauses, f"{name} waits for other threads, which only a kernel can"
    return f"{_signature(name)}{{struct{{{fields}}}own[1];\n{code}}}"


def _translate_body(translator, parameters, body):
    """Returns the fields of the structure that holds a thread's own memory, and the statements."""
    for n, (_, parameter, _) in enumerate(parameters):
        translator.addresses[parameter] = f"(u64)parameters[{n}]"
    sizes = {}
    for array, size in _OWN_MEMORY.findall(body):  # each call declares its arguments again
        sizes[array] = max(sizes.get(array, 0), int(size or 8))
        translator.addresses[array] = f"(u64)own->{identifier(array)}"

    lines = []
    for label, statement in _LABEL_OR_STATEMENT.findall(body):
        if label:
            lines.append(f"{identifier(label)}:;")
        elif statement and not statement.startswith("."):  # which would be a declaration
            lines.append(translator.statement(statement))

    fields = [f"char {identifier(a)}[{n}] __attribute__((aligned(16)));" for a, n in sizes.items()]
    fields += [f"u64 {register};" for register in sorted(translator.registers)]
    return "".join(["int resume_at;", *fields]), "\n".join([*lines, "return kEnded;"])
