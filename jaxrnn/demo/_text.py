"""The text to learn from."""

import codecs
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np

# The UTF-32 marks come first, because one begins with a UTF-16 mark.
_BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "UTF-32"),
    (codecs.BOM_UTF32_BE, "UTF-32"),
    (codecs.BOM_UTF16_LE, "UTF-16"),
    (codecs.BOM_UTF16_BE, "UTF-16"),
]
_LINE_ENDING = re.compile("\r\n|[\r\x85\u2028\u2029]")
WINDOW = 64  # characters in a training sequence
_HELD_OUT_EVERY = 10
_LONGEST_BLOCK = 16 * WINDOW
SHORTEST_TEXT = _HELD_OUT_EVERY * (WINDOW + 1)


class TextError(Exception):
    """The file cannot be learnt from."""


class Corpus(NamedTuple):
    """Characters as indices into `alphabet`."""

    alphabet: str
    training: np.ndarray  # [characters]
    held_out: np.ndarray  # [blocks, characters]


def builtin_text() -> str:
    """Python's language reference. Its topics overlap, and a repeat would leak into the test."""
    from pydoc_data.topics import topics

    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(part.strip("\n") for part in paragraphs))


def read_text(path: Path) -> str:
    """UTF-8, or what a byte order mark names.

    Line endings, the form of accents and the end of the file depend on the editor, not on the
    text, so each is made uniform.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        raise TextError(f"cannot be read: {error.strerror}") from None
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "UTF-8")
    if "\0" in data.decode(encoding, "replace"):
        raise TextError("is binary, or UTF-16 without a byte order mark; save it as UTF-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise TextError(f"is not {encoding} at byte {error.start}; save it as UTF-8") from None
    # Files that were joined have byte order marks in the middle too.
    text = unicodedata.normalize("NFC", _LINE_ENDING.sub("\n", text.replace("\ufeff", "")))
    if not text.strip():
        raise TextError("is empty, or only white space")
    text = text.rstrip() + "\n"
    if len(text) < SHORTEST_TEXT:
        raise TextError(f"is too short: it has {len(text)} characters of {SHORTEST_TEXT} needed")
    return text


def split(text: str) -> Corpus:
    """Holds every tenth block of the text out."""
    alphabet = "".join(sorted(set(text)))
    index = {character: n for n, character in enumerate(alphabet)}
    codes = np.array([index[character] for character in text], np.int32)
    size = min(_LONGEST_BLOCK, len(codes) // _HELD_OUT_EVERY)
    blocks = codes[: len(codes) // size * size].reshape(-1, size)
    held = np.arange(1, len(blocks) + 1) % _HELD_OUT_EVERY == 0
    return Corpus(alphabet, blocks[~held].ravel(), blocks[held])
