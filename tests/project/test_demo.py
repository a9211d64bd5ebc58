import re
import unicodedata

import numpy as np
import pytest

from jaxrnn.demo import _text
from jaxrnn.demo.__main__ import main

TEXT = "Façade, naïve 東京.\n" * 60


@pytest.mark.usefixtures("lenient_promotion")
def test_it_learns_a_file_with_a_gradient_penalty(tmp_path, capsys):
    (path := tmp_path / "text").write_text(TEXT, "utf-8")
    main(["--text", str(path), "--steps", "25", "--penalty"])
    output = capsys.readouterr()
    assert "implementation: cpu" in output.out and "25/25" in output.err
    assert float(re.search(r"held-out loss: (\S+)", output.out)[1]) < 0.2
    assert "naïve 東京" in output.out.partition("sample:")[2]


def test_held_out_text_is_never_trained_on():
    corpus = _text.split("".join(map(chr, range(1000, 3005))))
    assert corpus.held_out.size == 200 and corpus.training.size == 1800
    assert not np.intersect1d(corpus.training, corpus.held_out).size


def test_the_builtin_text_repeats_no_paragraph():
    paragraphs = _text.builtin_text().split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_way_of_saving_reads_alike(tmp_path, encoding):
    forms = [TEXT.replace("\n", ending) for ending in ("\n", "\r", "\r\n", "\x85", "\u2028")]
    forms += [TEXT.replace("\n", "\r\n", 7), TEXT.replace("\n", "\n\ufeff", 1)]
    forms += [TEXT.rstrip(), TEXT + " \n\n", unicodedata.normalize("NFD", TEXT)]
    for form in forms:
        for mark in ("\ufeff", ""):
            (path := tmp_path / "text").write_bytes((mark + form).encode(encoding))
            assert _text.read_text(path) == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "cannot be read"),
        (b"", "is empty"),
        (b" \r\n" * 999, "only white space"),
        (b"tiny", "is too short"),
        (bytes(range(256)) * 9, "is binary"),
        (b"\xff\xfe" + b"A\0\0\0" * 999, "is binary"),
        (("中a" * 999).encode("utf-16-le"), "UTF-16 without a byte order mark"),
        (TEXT.encode("utf-16")[:-1], "not UTF-16-LE at byte"),
        ("café ".encode("latin-1") * 200, "not UTF-8 at byte 3"),
    ],
    ids=["missing", "empty", "blank", "tiny", "binary", "marked", "unmarked", "cut", "latin-1"],
)
def test_a_bad_file_is_explained(tmp_path, capsys, data, cause):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit):
        main(["--text", str(tmp_path / "text")])
    assert cause in capsys.readouterr().err
