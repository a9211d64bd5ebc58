"""Writes files into `tests/saved`, in ways that cannot replace one that is there."""

from pathlib import Path

import orbax.checkpoint as ocp

SAVED = Path(__file__).parents[1] / "saved"


def write_new(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb") as file:
        file.write(data)


def write_orbax(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve(), tree)  # which refuses a folder that exists
    # Orbax puts the folder's full path in this file, and only asks whether the file exists.
    (folder / "commit_success.txt").write_text("Committed.\n")
