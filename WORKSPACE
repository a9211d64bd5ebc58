# Not "jaxrnn": a runfiles directory of that name would shadow the Python package.
workspace(name = "jaxrnn_source")

load("//bazel:python.bzl", "python_environment")

python_environment(name = "jaxrnn_python")

register_toolchains("@jaxrnn_python//:toolchain")
