"""Translates the PTX of XLA's own kernels into C, so that the stand-in GPU can run them.

It knows the instructions of XLA's loops, reductions and transpositions, and no tensor cores. A
kernel that reaches any other instruction prints it and aborts.
"""
