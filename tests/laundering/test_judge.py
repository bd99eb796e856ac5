"""A scripted server plays the faults that a real one cannot be asked for."""

import http.server
import json
import threading

import pytest

from offtarget import OfftargetError
from offtarget.laundering import judge
from offtarget.laundering.profiles import KEY_VARIABLE, LaunderingSettings


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    script, keys = [], []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            keys.append(self.headers["Authorization"])
            reply = script.pop(0)
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            body = json.dumps({"choices": [{"message": {"content": reply}}]})
            self.wfile.write(reply if isinstance(reply, bytes) else body.encode())

    monkeypatch.setattr(judge, "PAUSE_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv(KEY_VARIABLE, "hunter2")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}/v1"
        yield (
            judge.Judge(LaunderingSettings(judge=address, judge_model="m"), tmp_path),
            script,
            keys,
        )
        server.shutdown()


def test_faults_are_retried_verdicts_are_cached_and_the_key_is_not(scripted, tmp_path):
    reader, script, keys = scripted
    script += [500, 429, b"<html>", "**Yes** hunter2"]
    assert reader.verdicts(["a", "a"]) == [True, True]
    assert reader.verdicts(["a"]) == [True]
    assert keys == ["Bearer hunter2"] * 4
    assert [path.read_text() for path in tmp_path.iterdir()] == ["true\n"]


@pytest.mark.parametrize("replies", [[500] * 4, [400], ["Nothing to say"], ["yes or no"], [None]])
def test_a_failed_or_unreadable_verdict_is_missing_and_asked_for_again(scripted, replies):
    reader, script, _ = scripted
    script += [*replies, "No."]
    verdicts = reader.verdicts(["a"]) + reader.verdicts(["a"])
    assert verdicts == [None, False]
    counts = judge.tally([{"haiku": False}] * 2, verdicts)
    assert counts == {"judged": 1, "missing": 1, "judge_count": 0, "agreeing": 1}


@pytest.mark.parametrize("status", [401, 404, 302])
def test_a_refusal_is_an_error(scripted, status):
    reader, script, _ = scripted
    script.append(status)
    with pytest.raises(OfftargetError, match=f"answered {status}"):
        reader.verdicts(["a"])
