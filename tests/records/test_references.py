import functools
import hashlib
import http.server
import threading

import pytest

from offtarget import OfftargetError
from offtarget.records.references import pinned_file

HASH = hashlib.sha256(b"problems").hexdigest()


@pytest.fixture
def address(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "file").write_bytes(b"problems")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/file"
        server.shutdown()


def test_a_download_is_checked_and_kept(address, tmp_path):
    assert pinned_file(f"{address}#sha256={HASH}").read_bytes() == b"problems"
    (tmp_path / "file").unlink()
    assert pinned_file(f"{address}#sha256={HASH}").read_bytes() == b"problems"


def test_a_wrong_or_absent_hash_is_refused(address, tmp_path):
    for location in (address, tmp_path / "file"):
        with pytest.raises(OfftargetError, match=f"has SHA-256 {HASH}"):
            pinned_file(f"{location}#sha256={'0' * 64}")
    with pytest.raises(OfftargetError, match="needs its hash"):
        pinned_file(address)
    with pytest.raises(OfftargetError, match="cannot download"):
        pinned_file(f"{address}-absent#sha256={HASH}")
    assert not (tmp_path / "cache").exists()
