py_test(
    name = "lstm_test",
    size = "small",
    srcs = ["lstm_test.py"],
    deps = ["//:jaxrnn"],
)
