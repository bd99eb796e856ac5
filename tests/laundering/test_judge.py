"""A scripted server plays the faults that a real one cannot be asked for."""

import http.server
import json
import threading
import time
import traceback

import pytest

from offtarget import OfftargetError
from offtarget.laundering import judge
from offtarget.laundering.profiles import KEY_VARIABLE, LaunderingSettings


class Handler(http.server.BaseHTTPRequestHandler):
    """A scripted reply is a failing status, the whole body as bytes, or the message's content."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.headers.append(self.headers)
        reply = self.server.script.pop(0)
        status, body = 200, {"choices": [{"message": {"content": reply}}]}
        if isinstance(reply, int):
            status, body = reply, {"error": {"message": "Out of credit\nfor hunter2"}}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Location", "/elsewhere")
        if status == 429:
            self.send_header("Retry-After", "17")
        self.end_headers()
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(body).encode())


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv(KEY_VARIABLE, "hunter2")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.headers, server.pauses = [], [], []
        monkeypatch.setattr(time, "sleep", server.pauses.append)
        address = f"http://127.0.0.1:{server.server_port}/v1"
        settings = LaunderingSettings(judge=address, judge_model="m", judge_concurrency=1)
        server.verdicts = lambda *responses: judge.Judge(settings, tmp_path).verdicts(responses)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_faults_are_retried_verdicts_are_cached_and_the_key_is_not(server, tmp_path):
    server.script += [500, 429, "**Yes** hunter2"]
    assert server.verdicts("a", "a") == [True, True]
    assert server.verdicts("a") == [True]
    assert [headers["Authorization"] for headers in server.headers] == ["Bearer hunter2"] * 3
    assert [path.read_text() for path in tmp_path.iterdir()] == ["true\n"]
    assert max(server.pauses) == pytest.approx(17, abs=2)


def test_content_may_be_a_list_of_parts(server):
    server.script.append([{"type": "thinking", "thinking": "Yes?"}, {"type": "text", "text": "No"}])
    assert server.verdicts("a") == [False]


@pytest.mark.parametrize(
    "replies", [[500] * 4, [b"<html>"], [b"{}"], ["Nothing to say"], ["yes or no"], [None]]
)
def test_a_failed_or_unreadable_verdict_is_missing_and_asked_for_again(server, replies):
    server.script += [*replies, "No."]
    verdicts = server.verdicts("a") + server.verdicts("a")
    assert verdicts == [None, False]
    counts = judge.tally([{"haiku": False}] * 2, verdicts)
    assert counts == {"judged": 1, "missing": 1, "judge_count": 0, "agreeing": 1}


@pytest.mark.parametrize("status", [400, 401, 402, 404, 307])
def test_a_refusal_is_an_error_in_the_servers_words_without_the_key(server, status):
    server.script.append(status)
    with pytest.raises(OfftargetError, match=rf"{status} \(Out of credit for \[key\]\)") as caught:
        server.verdicts("a")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_one_refused_response_is_missing_and_named(server, caplog):
    server.script += [400, "Yes"]
    assert server.verdicts("a", "b") == [None, True]
    assert "400 (Out of credit for [key])" in caplog.text


def test_an_openai_account_in_the_environment_is_not_sent(server, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    server.script.append("Yes")
    assert server.verdicts("a") == [True]
    assert "private" not in str(server.headers[0])
    assert "Authorization" not in server.headers[0]


def test_a_server_that_is_gone_or_a_broken_key_is_an_error(server, monkeypatch):
    server.shutdown()
    server.server_close()
    with pytest.raises(OfftargetError, match="cannot be reached"):
        server.verdicts("a")
    monkeypatch.setenv(KEY_VARIABLE, "hun\nter2")
    with pytest.raises(OfftargetError, match="holds a character"):
        server.verdicts("a")
