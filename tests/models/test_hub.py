"""Fetching a checkpoint, from a hub that the test serves itself."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.helpers import FIXTURES, run_python
from tests.tokenizer.tokenizer_cases import FOLDER

pytest.importorskip("huggingface_hub")

COMMITS = {"main": "a" * 40, "old": "b" * 40}
MODELS = {"a" * 40: "distilbert_masked", "b" * 40: "distilbert_sequence"}


class Hub(BaseHTTPRequestHandler):
    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        parts = self.path.split("/")
        if "forbidden" in parts:
            return self._answer(403, {})
        if len(parts) != 6 or parts[2] != "tiny":
            return self._answer(401, {"X-Error-Code": "GatedRepo" if "gated" in parts else "RepoNotFound"})
        revision, name = parts[4:]
        if (commit := COMMITS.get(revision, revision)) not in MODELS:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        for path in FIXTURES / "pretrained" / MODELS[commit] / name, FOLDER / "distilbert_cased" / name:
            if path.exists():
                data = path.read_bytes()
                return self._answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}, data)
        return self._answer(404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def printed(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1", "HF_TOKEN": ""}
        settings |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        yield lambda code, **more: run_python(PRELUDE + code, **settings | more).stdout.splitlines()
        server.shutdown()


PRELUDE = """
from fastseq import Tokenizer, from_pretrained
def show(name, **options):
    try:
        print(from_pretrained(name, **options).head, len(Tokenizer.from_pretrained(name, **options).encode("Hello")))
    except OSError as error:
        print(error)
"""


def test_revisions_and_refusals(printed):
    calls = ["'me/tiny'", "'me/tiny', revision='old'", "'me/tiny', revision='new'", "'me/gated'", "'me/absent'"]
    calls.append("'me/forbidden'")
    lines = printed("\n".join(f"show({call})" for call in calls))
    assert [line.split()[0] for line in lines[:2]] == ["masked", "sequence"]
    assert lines[2] == "me/tiny has no revision 'new'"
    assert "is gated: accept its terms" in lines[3] and "hf auth login" in lines[3]
    assert "shows no such model" in lines[4] and "refused access to it (HTTP 403)" in lines[5]


def test_a_snapshot_loads_offline_though_the_cache_does_not_say_what_the_hub_lacks(printed, tmp_path):
    online = printed("show('me/tiny')")
    for note in tmp_path.rglob(".no_exist/*/*"):
        note.unlink()
    lines = printed("show('me/tiny'); show('me/other')", HF_HUB_OFFLINE="1")
    assert lines[0] == online[0] and "cannot be fetched from Hugging Face" in lines[1]
