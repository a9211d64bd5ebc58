import re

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


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\r"), ("utf-8-sig", "\n"), ("utf-16", "\r\n")]
)
def test_encodings_and_line_endings(tmp_path, encoding, newline):
    (path := tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert _text.read_text(path) == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "cannot be read"),
        (b"", "is empty"),
        (b"tiny", "is too short"),
        (bytes(range(256)) * 9, "is binary"),
        ("café ".encode("latin-1") * 200, "is not UTF-8 at byte 3"),
    ],
    ids=["missing", "empty", "tiny", "binary", "latin-1"],
)
def test_a_bad_file_is_explained(tmp_path, capsys, data, cause):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit):
        main(["--text", str(tmp_path / "text")])
    assert cause in capsys.readouterr().err
