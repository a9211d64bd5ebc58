"""A repository of one Python environment's interpreter and headers."""

_FIND_FOLDERS = """
import importlib.util, json, sys, sysconfig

folders = {"python": sysconfig.get_path("include")}
for package in ("jaxlib", "pybind11"):
    spec = importlib.util.find_spec(package)
    if spec is None:
        sys.exit(f"{package} is not installed")
    folders[package] = spec.submodule_search_locations[0] + "/include"
print(json.dumps([sys.executable, folders]))
"""

def _python_environment(context):
    python = context.os.environ.get("JAXRNN_PYTHON") or context.attr.python
    found = context.execute([python, "-c", _FIND_FOLDERS])
    if found.return_code:
        fail("jaxrnn needs a Python with jaxlib and pybind11. Name one with " +
             "--repo_env=JAXRNN_PYTHON=/path/to/python. {}: {}".format(python, found.stderr))
    interpreter, folders = json.decode(found.stdout)
    for name, folder in folders.items():
        context.symlink(folder, "include/" + name)
    context.template("BUILD", Label(":python.BUILD"), {"{interpreter}": interpreter})

python_environment = repository_rule(
    doc = "Provides `:xla_ffi`, `:pybind11`, and `:toolchain` to run Python targets.",
    implementation = _python_environment,
    attrs = {
        "python": attr.string(
            default = "python3",
            doc = "An absolute path, or a name on PATH. JAXRNN_PYTHON overrides it.",
        ),
    },
    environ = ["JAXRNN_PYTHON", "PATH", "PYTHONPATH"],
    local = True,
)
