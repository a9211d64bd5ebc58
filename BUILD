# The same library as CMakeLists.txt builds. See docs/bazel.md.
load("//bazel:native.bzl", "COPTS", "KERNEL_SOURCES", "kernels", "part")

X86 = "@platforms//cpu:x86_64"

# The folders of lib/ whose sources need no flags of their own.
PLAIN_FOLDERS = [
    "ffi",
    "runtime",
    "vendor",
]

py_library(
    name = "jaxrnn",
    srcs = glob(["jaxrnn/**/*.py"]),
    data = [":_jaxrnn.so"],
    imports = ["."],
    visibility = ["//visibility:public"],
)

cc_binary(
    name = "_jaxrnn.so",
    srcs = glob(["lib/*.cc"]) + [":source_digest"],
    copts = COPTS,
    linkopts = [
        "-ldl",
        "-pthread",
    ] + select({
        # The interpreter supplies Python's own functions.
        "@platforms//os:macos": ["-Wl,-undefined,dynamic_lookup"],
        "//conditions:default": [],
    }),
    linkshared = True,
    visibility = ["//visibility:public"],
    deps = [
        ":cpu",
        ":cuda",
        ":headers",
        "@jaxrnn_python//:pybind11",
    ] + [":" + folder for folder in PLAIN_FOLDERS],
)

cc_library(
    name = "headers",
    includes = ["lib"],
    textual_hdrs = glob(["lib/**/*.h"]),
    deps = ["@jaxrnn_python//:xla_ffi"],
)

[
    part(
        name = folder,
        srcs = glob(["lib/{}/**/*.cc".format(folder)]),
    )
    for folder in PLAIN_FOLDERS
]

# The trials of this build's GPU kernels are stored under a hash of their source.
genrule(
    name = "source_digest",
    srcs = glob([
        "lib/**/*.cc",
        "lib/**/*.h",
    ]),
    outs = ["source_digest.cc"],
    cmd = "$(location :digest) $@ $(SRCS)",
    tools = [":digest"],
)

py_binary(
    name = "digest",
    srcs = ["lib/digest.py"],
)

# The CUDA kernels ship as text, which NVRTC compiles at run time.
genrule(
    name = "cuda_kernel_text",
    srcs = ["lib/cell.h"] + glob(["lib/cuda/kernels/*.h"]),
    outs = ["lib/cuda_kernel_text.inc"],
    cmd = "$(location :embed) $@ $(SRCS)",
    tools = [":embed"],
)

py_binary(
    name = "embed",
    srcs = ["lib/cuda/embed.py"],
)

part(
    name = "cuda",
    srcs = glob(["lib/cuda/*.cc"]) + [":cuda_kernel_text"],
)

part(
    name = "cpu",
    srcs = glob(
        ["lib/cpu/**/*.cc"],
        exclude = KERNEL_SOURCES,
    ),
    local_defines = select({
        X86: ["JAXRNN_X86_KERNELS"],
        "//conditions:default": [],
    }),
    deps = [":kernels_portable512"] + select({
        X86: [
            ":kernels_avx2",
            ":kernels_avx512",
            ":kernels_portable_x86",
        ],
        "//conditions:default": [":kernels_portable"],
    }),
)

kernels(
    name = "kernels_avx512",
    copts = [
        "-mavx512f",
        "-mavx512dq",
        "-mfma",
    ],
    isa = "avx512",
    registers = 32,
    vector_bytes = 64,
)

kernels(
    name = "kernels_avx2",
    copts = [
        "-mavx2",
        "-mfma",
    ],
    isa = "avx2",
    registers = 16,
    vector_bytes = 32,
)

kernels(
    name = "kernels_portable_x86",
    isa = "portable",
    registers = 16,
    vector_bytes = 16,
)

# On Arm, GCC's early scheduling makes the largest tiles spill. Clang ignores the option.
kernels(
    name = "kernels_portable",
    copts = [
        "-fno-schedule-insns",
        "-Wno-ignored-optimization-argument",
    ],
    isa = "portable",
    registers = 32,
    vector_bytes = 16,
)

# AVX-512's widths and tiles without its instructions, so that any machine can test that form.
kernels(
    name = "kernels_portable512",
    copts = ["-O1"],
    isa = "portable512",
    registers = 32,
    vector_bytes = 64,
)
