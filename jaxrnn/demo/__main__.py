"""Trains a character language model, then prints its held-out loss and a sample."""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrnn._core.optional import needs_extra
from jaxrnn.demo import _text
from jaxrnn.demo._model import Model, loss, sample

with needs_extra("demo"):
    import optax
    from tqdm import trange

_BATCH = 16
_LEARNING_RATE = 1e-2
_SAMPLE_LENGTH = 400


def parse_arguments(argv: list[str] | None) -> tuple[argparse.Namespace, str]:
    """Returns the checked options and the text to learn from."""
    parser = argparse.ArgumentParser("python -m jaxrnn.demo", description=__doc__)
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="by default, Python's language reference"
    )
    parser.add_argument(
        "--penalty",
        type=float,
        nargs="?",
        const=0.1,
        default=0.0,
        metavar="WEIGHT",
        help="add a gradient penalty, which trains through grad(grad); WEIGHT defaults to 0.1",
    )
    parser.add_argument("--steps", type=int, default=1500, help="updates (default: %(default)s)")
    arguments = parser.parse_args(argv)
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    if not 0 <= arguments.penalty < math.inf:
        parser.error(f"--penalty must be finite and at least 0, got {arguments.penalty}")
    try:
        text = _text.read_text(arguments.text) if arguments.text else _text.builtin_text()
    except _text.TextError as problem:
        parser.error(f"--text {arguments.text} {problem}")
    return arguments, text


def train(model: Model, text: np.ndarray, steps: int, penalty: float) -> Model:
    """Returns the model after `steps` updates of AdamW on random windows of the text."""
    schedule = optax.warmup_cosine_decay_schedule(0, _LEARNING_RATE, steps // 30, steps)
    optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, weight_decay=0.05))

    @jax.jit
    def update(model: Model, moments: Any, batch: jax.Array) -> tuple[Model, Any, jax.Array]:
        gradient, nats = jax.grad(loss, has_aux=True)(model, batch, penalty)
        changes, moments = optimiser.update(gradient, moments, model)
        return optax.apply_updates(model, changes), moments, nats

    rng, moments = np.random.default_rng(0), optimiser.init(model)
    offsets = np.arange(_text.WINDOW + 1)[:, None]
    with trange(steps, desc="training", unit="step") as progress:
        for _ in progress:
            starts = rng.integers(len(text) - _text.WINDOW, size=_BATCH)
            model, moments, nats = update(model, moments, text[starts + offsets])
            progress.set_postfix(loss=f"{float(nats):.3f}", refresh=False)
    return model


def held_out_nats(model: Model, blocks: np.ndarray) -> float:
    """Returns the mean loss on the held-out blocks, in nats per character."""
    parts = np.split(blocks, range(_BATCH, len(blocks), _BATCH))  # which bounds the memory
    nats = [jax.jit(loss)(model, part.T)[1] for part in parts]
    return float(np.average(nats, weights=[len(part) for part in parts]))


def main(argv: list[str] | None = None) -> None:
    arguments, text = parse_arguments(argv)
    corpus = _text.split(text)
    model = Model.init(jax.random.key(0), len(corpus.alphabet))
    x = jax.ShapeDtypeStruct((_BATCH, _text.WINDOW, model.embedding.shape[1]), "float32")
    print(
        f"text: {corpus.training.size:,} characters to train on, {corpus.held_out.size:,} held out"
    )
    print(f"model: {model.lstm}")
    jax.eval_shape(model.lstm, x)  # on a GPU, this first use runs the trial
    print(f"implementation: {model.lstm.explain(x).implementation}", flush=True)

    model = train(model, corpus.training, arguments.steps, arguments.penalty)
    print(f"held-out loss: {held_out_nats(model, corpus.held_out):.3f} nats per character")
    keys = jax.random.split(jax.random.key(1), _SAMPLE_LENGTH)
    written = "".join(corpus.alphabet[n] for n in sample(model, corpus.training[0], keys).tolist())
    encoding = sys.stdout.encoding or "utf-8"  # a terminal may lack the text's characters
    print("sample:\n" + written.encode(encoding, "replace").decode(encoding))


if __name__ == "__main__":
    main()
