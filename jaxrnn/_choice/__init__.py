"""Chooses the back end for each call, and runs the trials that inform the choice on a GPU.

A trial times each candidate back end on the user's own GPU, and compares its results with the
CPU's. A check does the same comparison for one exact launch of our CUDA kernels. Both run in a
child process, and their verdicts are stored as a record. `docs/gpu.md` describes them for users.
"""
