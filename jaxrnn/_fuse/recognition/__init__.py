"""Recognises a standard cell in a user's scan, and calls a network in its place.

The core of a loop is the states that pass through a matrix product from one step to the next, with
the operations that update them. A match is proved from the formula, and never from samples.

| Module | Job |
|---|---|
| `recurrence` | Reads a group of states as a cell, once for each setting of its masks and resets |
| `reader`, `views`, `polynomial` | Turn a value into a formula that no spelling changes |
| `formulas`, `relu` | Match those against the standard cells |
| `skipped` | Checks that no result needs the cell at a step that the network skips |
| `call`, `weights` | Build the `Weights` and call the network |
"""
