load("@bazel_tools//tools/python:toolchain.bzl", "py_runtime_pair")

package(default_visibility = ["//visibility:public"])

cc_library(
    name = "xla_ffi",
    hdrs = glob(["include/jaxlib/xla/ffi/api/*.h"]),
    includes = ["include/jaxlib"],
)

cc_library(
    name = "pybind11",
    hdrs = glob([
        "include/pybind11/**/*.h",
        "include/python/**/*.h",
    ]),
    includes = [
        "include/pybind11",
        "include/python",
    ],
)

py_runtime(
    name = "runtime",
    interpreter_path = "{interpreter}",
    python_version = "PY3",
    stub_shebang = "#!{interpreter}",
)

py_runtime_pair(
    name = "runtimes",
    py3_runtime = ":runtime",
)

toolchain(
    name = "toolchain",
    toolchain = ":runtimes",
    toolchain_type = "@bazel_tools//tools/python:toolchain_type",
)
