"""Matches the core of a loop against the standard cells, and calls a network in its place.

| Module | Job |
|---|---|
| `recurrence` | Reads a group of states as a cell, once for each setting of its masks and resets |
| `reader`, `views`, `polynomial` | Turn a value into a formula that no spelling changes |
| `formulas`, `relu` | Match those against the standard cells |
| `skipped` | Checks that no result needs the cell at a step that the network skips |
| `call`, `weights` | Build the `Weights` and call the network |
"""
