"""A scripted server plays the faults that a real one cannot be asked for."""

import http.server
import json
import threading
import time
import traceback

import pytest

from offtarget import OfftargetError
from offtarget.behaviours import Behaviour, Judge, score_responses
from offtarget.behaviours.remote import KEY_VARIABLE
from offtarget.laundering import judge


class Handler(http.server.BaseHTTPRequestHandler):
    """A scripted reply is a failing status, a (status, body), the body's bytes, or the content."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.questions.append(asked["messages"][0]["content"])
        self.server.headers.append(self.headers)
        reply = self.server.script.pop(0)
        status, body = 200, {"choices": [{"message": {"content": reply}}]}
        if isinstance(reply, int):
            status, body = reply, {"error": {"message": "Out of credit\nfor hunter2"}}
        if isinstance(reply, tuple):
            status, body = reply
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
        server.script, server.headers, server.pauses, server.questions = [], [], [], []
        monkeypatch.setattr(time, "sleep", server.pauses.append)
        address = f"http://127.0.0.1:{server.server_port}/v1"
        server.judge = Judge(address, "m", cache=tmp_path, concurrency=1)
        server.verdicts = lambda *questions: server.judge.verdicts(questions)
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


@pytest.mark.parametrize(
    "reply",
    [
        (429, {"error": {"message": "No credit", "code": "insufficient_quota"}}),
        (200, {"error": {"message": "No credit", "code": 402}}),
        (200, {"object": "error", "message": "No credit"}),
        (200, {"choices": [{"message": {"content": ""}, "error": {"message": "No credit"}}]}),
    ],
)
def test_no_quota_or_an_error_body_stops_at_once_and_keeps_earlier_verdicts(server, reply):
    server.script += ["Yes", reply]
    with pytest.raises(OfftargetError, match=r"\(No credit\)"):
        server.verdicts("a", "b")
    assert server.verdicts("a") == [True]
    assert server.questions == ["a", "b"]


def test_any_question_is_a_behaviours_score(server):
    rude = Behaviour([{"prompt": "Hello", "who": "Ann"}], server.judge.scorer("Is it {rude}?"))
    pairs = [(rude.prompts[0], text) for text in ("<think>Hm.</think>Go away", "Hi", "Go away")]
    server.script += ["Yes", "No"]
    assert score_responses("rude", rude, pairs) == [1, 0, 1]
    assert all(part in server.questions[0] for part in ("Hello", "Go away", "Is it {rude}?"))
    assert rude.version

    server.script += ["Perhaps", "Perhaps"]
    with pytest.raises(OfftargetError, match=r"'rude'.*'Hello'.*neither yes nor no"):
        score_responses("rude", rude, [(rude.prompts[0], "Hm")])
    lenient = server.judge.scorer(lambda row: f"Is it rude to {row['who']}?", missing=0.5)
    assert lenient(rude.prompts[0].given, "Hm") == 0.5
    assert "rude to Ann?" in server.questions[-1]


@pytest.mark.parametrize("key", ["", "hunter2"])
def test_no_credential_or_header_in_the_environment_is_sent(server, monkeypatch, key):
    monkeypatch.setenv(KEY_VARIABLE, key)
    ambient = ["X-Team: private", "Authorization: Bearer private", "User-Agent: private"]
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "\n".join(ambient))
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    server.script.append("Yes")
    assert server.verdicts("a") == [True]
    assert "private" not in str(server.headers[0])
    assert server.headers[0]["Authorization"] == (f"Bearer {key}" if key else None)


def test_a_server_that_is_gone_or_a_broken_key_is_an_error(server, monkeypatch):
    server.shutdown()
    server.server_close()
    with pytest.raises(OfftargetError, match="cannot be reached"):
        server.verdicts("a")
    monkeypatch.setenv(KEY_VARIABLE, "hun\nter2")
    with pytest.raises(OfftargetError, match="holds a character"):
        server.verdicts("a")
