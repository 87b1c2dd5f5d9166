import base64
import hashlib
import json
import os
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture(autouse=True)
def no_account(monkeypatch, tmp_path):
    """No login, no settings of the user's, and a closed loopback port for the server."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in "NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_ARTIFACT_DIR":
            monkeypatch.setenv(name, str(tmp_path / "home" / name))
        yield


@pytest.fixture
def api_key(no_account, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    return KEY


@pytest.fixture
def server(api_key, monkeypatch):
    with Server() as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", running.url)
        yield running
        running.shutdown()


class Server(ThreadingHTTPServer):
    """As much of W&B's API as it takes to keep histories and to hand out one artifact."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.histories, self.summaries, self.files = {}, {}, {}
        self.takes_rows = True

    def stream(self, run, files):
        if history := files.get("wandb-history.jsonl"):
            rows = self.histories.setdefault(run, [])
            rows[history["offset"] :] = map(json.loads, history["content"])
        if summary := files.get("wandb-summary.json"):
            self.summaries[run] = summary["content"][-1]

    def answer(self, operation, variables):
        name = variables.get("name")
        project = {"id": "p", "internalId": "p", "name": "project", "entity": {"name": "me"}}
        if operation == "UpsertBucket":
            bucket = {"id": name, "name": name, "displayName": name, "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if operation == "RunResumeStatus" and (rows := self.histories.get(name)):
            bucket = {
                **{"id": name, "name": name, "config": "{}", "wandbConfig": '{"t": 1}'},
                **{"historyLineCount": len(rows), "eventsLineCount": 0, "logLineCount": 0},
                "historyTail": json.dumps([json.dumps(rows[-1])]),
                "eventsTail": "[]",
                "summaryMetrics": self.summaries[name],
            }
            return {"model": {"bucket": bucket}}
        if operation == "ArtifactMembershipByName":
            return {"project": {"artifactCollectionMembership": self.membership(name, project)}}
        if operation == "FetchArtifactManifest":
            return {
                "artifact": {"currentManifest": {"file": {"directUrl": f"{self.url}/manifest"}}}
            }
        if operation == "GetArtifactMembershipFileUrls":
            nodes = [{"name": name, "directUrl": f"{self.url}/{name}"} for name in self.files]
            page = {"endCursor": None, "hasNextPage": False}
            files = {"pageInfo": page, "edges": [{"node": node} for node in nodes]}
            collection = {"__typename": "ArtifactSequence", "artifactMembership": {"files": files}}
            return {"project": {"artifactCollection": collection}}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": self.url} for name in variables["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "me", "entity": "me", "username": "me", "flags": "{}"}}

    def membership(self, name, project):
        if not self.files:
            return None
        sequence = {
            "__typename": "ArtifactSequence",
            "name": name.split(":")[0],
            "project": project,
        }
        shared = {"id": "a", "versionIndex": 0, "createdAt": "2026-01-01T00:00:00", "aliases": []}
        artifact = shared | {
            **{"__typename": "Artifact", "artifactSequence": sequence, "state": "COMMITTED"},
            **{"artifactType": {"name": "model"}, "description": None, "metadata": "{}"},
            **{"ttlDurationSeconds": 0, "ttlIsInherited": False, "tags": [], "historyStep": 0},
            **{"size": 1, "digest": "d", "commitHash": "c", "fileCount": 3, "updatedAt": None},
        }
        kind = {"__typename": "ArtifactCollectionMembership"}
        return kind | shared | {"artifactCollection": sequence, "artifact": artifact}

    def download(self, path):
        contents = {
            name: {
                "digest": base64.b64encode(hashlib.md5(data).digest()).decode(),
                "size": len(data),
            }
            for name, data in self.files.items()
        }
        manifest = {"version": 1, "storagePolicy": "wandb-storage-policy-v1", "contents": contents}
        return (
            self.files.get(path[1:]) or json.dumps(manifest | {"storagePolicyConfig": {}}).encode()
        )


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, self.server.download(self.path))

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(200, b"")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.endswith("file_stream"):
            operation = re.search(r"(?:query|mutation) (\w+)", body["query"])[1]
            data = self.server.answer(operation, body.get("variables") or {})
            self.reply(200, json.dumps({"data": data}).encode())
        elif self.server.takes_rows:
            self.server.stream(self.path.split("/")[-2], body.get("files", {}))
            self.reply(200, b"{}")
        else:
            self.reply(503, b"{}")

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
