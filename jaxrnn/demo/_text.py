"""Reads the demo's text, and splits it into a part to train on and a part to hold out."""

import json
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np

_LINE_ENDING = re.compile("\r\n|[\r\x85\u2028\u2029]")
WINDOW = 64  # characters in a training sequence
_HELD_OUT_EVERY = 10
_LONGEST_BLOCK = 16 * WINDOW
SHORTEST_TEXT = _HELD_OUT_EVERY * (WINDOW + 1)


class TextError(Exception):
    """Raised for a file that cannot be learnt from. Its text continues the file's name."""


class Corpus(NamedTuple):
    """A text whose characters are encoded as indices into `alphabet`."""

    alphabet: str
    training: np.ndarray  # [characters]
    held_out: np.ndarray  # [blocks, characters]


def builtin_text() -> str:
    """Returns Python's language reference, without the paragraphs that its topics repeat.

    A repeat could lie in both the training text and the held-out text.
    """
    from pydoc_data.topics import topics

    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(part.strip("\n") for part in paragraphs))


def read_text(path: Path) -> str:
    """Returns the text of a file in UTF-8, UTF-16 or UTF-32, or raises `TextError`.

    Older encodings can only be guessed at, so they are refused.

    Line endings, the form of accents and the end of the file depend on the editor, not on the
    text, so each is made uniform.
    """
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise TextError(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise TextError(
            f"is binary, or not {error.encoding.upper()} at byte {error.start}; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise TextError("is binary, or UTF-16 without a byte order mark; save it as UTF-8")
    # Files that were joined have byte order marks in the middle too.
    text = unicodedata.normalize("NFC", _LINE_ENDING.sub("\n", text.replace("\ufeff", "")))
    if not text.strip():
        raise TextError("is empty, or only white space")
    text = text.rstrip() + "\n"
    if len(text) < SHORTEST_TEXT:
        raise TextError(f"is too short: it has {len(text)} characters of {SHORTEST_TEXT} needed")
    return text


def split(text: str) -> Corpus:
    """Returns the encoded text, with every tenth block of it held out."""
    alphabet = "".join(sorted(set(text)))
    index = {character: n for n, character in enumerate(alphabet)}
    codes = np.array([index[character] for character in text], np.int32)
    size = min(_LONGEST_BLOCK, len(codes) // _HELD_OUT_EVERY)
    blocks = codes[: len(codes) // size * size].reshape(-1, size)
    held = np.arange(1, len(blocks) + 1) % _HELD_OUT_EVERY == 0
    return Corpus(alphabet, blocks[~held].ravel(), blocks[held])
