import gzip
import hashlib
import http.server
import threading

import pytest

from fastseq import datasets

TEXT = b"Zwei M\xc3\xa4nner\n"


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The addresses that a server on the loopback has been asked for. It has TEXT under any name but ptb.test.txt."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(404 if self.path.endswith("ptb.test.txt") else 200)
            self.end_headers()
            self.wfile.write(gzip.compress(TEXT) if self.path.endswith(".gz") else TEXT)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(datasets, "_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / name)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("FASTSEQ_DATA", raising=False)
        yield asked
        server.shutdown()


def test_a_file_is_downloaded_unpacked_and_kept(served, monkeypatch):
    monkeypatch.setattr(datasets, "_CHECKSUMS", dict.fromkeys(datasets._CHECKSUMS, hashlib.sha256(TEXT).hexdigest()))
    for _ in range(2):
        assert [path.read_bytes() for path in (*datasets.multi30k("valid"), datasets.tiny_shakespeare())] == [TEXT] * 3
    assert [address.rpartition("/")[2] for address in served] == ["val.en.gz", "val.de.gz", "input.txt"]


@pytest.mark.parametrize(("split", "message"), [("train", "does not match the known hash"), ("test", "404")])
def test_a_wrong_or_missing_file_is_refused_and_not_kept(served, tmp_path, split, message):
    with pytest.raises(OSError, match=f"cannot download .*{message}"):
        datasets.ptb(split)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_local_folder_replaces_the_network(served, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTSEQ_DATA", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="FASTSEQ_DATA is set, but"):
        datasets.ptb()
    assert not served


def test_the_checksums_are_those_of_the_real_files(data_folder):
    paths = [datasets.tiny_shakespeare()]
    for split in "train", "valid", "test":
        paths += [*datasets.multi30k(split), datasets.ptb(split)]
    assert {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths} == datasets._CHECKSUMS
