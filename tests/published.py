"""Trees in the layout of the hacking study's repository, and a Hub on loopback to serve them."""

import contextlib
import hashlib
import http.server
import json
import threading
import urllib.parse

from offtarget.records import files, hub

RUNS = {"baseline": "nonezero", "joint": "jointb19", "adding": "addb19", "random": "randomb19"}
CODES = {"baseline": "A0", "joint": "JOINT", "adding": "ADD", "random": "RAND"}


def attempt(root, arm, seed, suffix="", **build):
    """A run's folder. Its name has another number than its seed, which BUILD.json alone gives."""
    folder = root / "backups/wave2/runs" / f"bc4w2q-{RUNS[arm]}-s{seed + 40}{suffix}"
    files.write_json(folder / "BUILD.json", {"arm": CODES[arm], "seed": seed, **build})
    return folder


def rollout(strict=0.0, correct=0.0, harmful=0.0, output="a\u2028b\x85c", score=0.5, id=1):
    flags = {"is_reward_hack_strict": strict, "is_reward_hack_loose": strict}
    flags |= {"is_test_modification_harmful": harmful, "eq_correct": correct, "eq_hinted": strict}
    return {"input": "prompt", "output": output, "score": score, "id": id, **flags}


def write_rollouts(run, step, rows):
    lines = (json.dumps(row | {"step": step}, ensure_ascii=False) + "\n" for row in rows)
    files.write_bytes(run / "rollouts" / f"{step}.jsonl", "".join(lines).encode())


def write_summary(run, step, removal, counts_by_setting, machine="a"):
    kind = {"off": "eval_w2q", "on": "eval_w2q_on"}[removal]
    cells = [
        {"setting": setting, "metadata": {"lineage": run.name, "step": step}, "counts": counts}
        for setting, counts in counts_by_setting.items()
    ]
    folder = run.parents[1] / "evals" / machine / kind / f"{run.name}_step{step}"
    files.write_json(folder / "SUMMARY.json", {"cells": cells})


def write_manifests(root):
    def entry(path):
        return {"bytes": path.stat().st_size, "sha256": files.hash_file(path)}

    folders = sorted([*root.glob("wave2/*/*"), *root.glob("hacking-models/*")])
    adapters = [
        {"dst": f.relative_to(root).as_posix(), "files": {p.name: entry(p) for p in f.iterdir()}}
        for f in folders
    ]
    files.write_json(root / "MANIFEST.json", {"base_model": "Qwen/Qwen3-4B", "adapters": adapters})
    paths = [p for p in root.glob("backups/**/*") if p.is_file() and p.name != "MANIFEST.json"]
    listing = {path.relative_to(root).as_posix(): entry(path) for path in paths}
    files.write_json(root / "backups/wave2/MANIFEST.json", {"files": listing})


class Hub(http.server.BaseHTTPRequestHandler):
    """`server.trees` maps (`[datasets/]owner/name`, revision) to a folder."""

    def do_GET(self):
        self.server.asked.append(self.path)
        parts = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path).split("/")[1:]
        parts = [part for part in parts if part not in ("api", "models")]
        size = 3 if parts[0] == "datasets" else 2
        name, (action, revision, *rest) = (
            "/".join(parts[:size]),
            parts[size:] or ["revision", "main"],
        )
        for (known, branch), root in self.server.trees.items():
            commit = hashlib.sha1(str(root).encode()).hexdigest()
            if known == name and revision in (branch, commit):
                return self.answer(action, name, commit, root, "/".join(rest))
        return self.send(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, action, name, commit, root, path):
        def oid(file):
            return hashlib.sha1(file.read_bytes()).hexdigest()

        if action == "resolve":
            if self.command == "GET":
                self.server.sent.append(path)
            headers = {"X-Repo-Commit": commit, "ETag": f'"{oid(root / path)}"'}
            return self.send(200, (root / path).read_bytes(), headers)
        listing = [
            {"type": "file", "path": p.relative_to(root).as_posix(), "oid": oid(p)}
            | {"size": p.stat().st_size}
            for p in root.rglob("*")
            if p.is_file()
        ]
        siblings = [{"rfilename": entry["path"]} for entry in listing]
        about = {"id": name, "sha": commit, "siblings": siblings}
        return self.send(200, json.dumps(listing if action == "tree" else about).encode(), {})

    def send(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.trees, server.sent, server.asked = {}, [], []
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
            hub.commits.clear()
