import pytest

from fastseq import read_lines, read_parallel

LINES = ["a\tb", "", "猫\u2028は\x0b\x0c\x85\rここ"]


@pytest.mark.parametrize(
    "data", ["\n".join(LINES) + "\n", "\n".join(LINES), "\ufeff" + "\r\n".join(LINES) + "\r\n"], ids=ascii
)
def test_only_a_line_feed_ends_a_line(tmp_path, data):
    (tmp_path / "a").write_bytes(data.encode())
    assert read_lines(tmp_path / "a") == LINES


def test_another_encoding_is_read_only_when_named(tmp_path):
    (tmp_path / "a").write_bytes("cat\n猫\n".encode("cp932"))
    assert read_lines(tmp_path / "a", "cp932") == ["cat", "猫"]
    with pytest.raises(ValueError, match=r"not utf-8 text \(line 2, byte \d+\).*cp932"):
        read_lines(tmp_path / "a")
    with pytest.raises(ValueError, match="'klingon' is not a text encoding"):
        read_lines(tmp_path / "a", "klingon")


def test_files_must_pair_up_but_for_blank_lines_at_the_end(tmp_path):
    for name, text in {"a": "1\n\n3", "b": "x\ny\nz\n\n \n", "c": "x\ny\n"}.items():
        (tmp_path / name).write_text(text)
    assert read_parallel(tmp_path / "a", tmp_path / "b") == (["1", "", "3"], ["x", "y", "z"])
    with pytest.raises(ValueError, match=r"a has 3 lines but .*c has 2"):
        read_parallel(tmp_path / "a", tmp_path / "c")
