"""Uploads through the Hub's real client, to a stand-in for the Hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub
import peft
import pytest
import tiny

import treadle

TOKENS = {"hf_writes0123456789": "write", "hf_reads01234567890": "read"}
WRITING_TOKEN, READING_TOKEN = TOKENS


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        # By name, whether each is private, and its files' bytes by their names.
        self.repositories = {}
        self.large_files = {}
        self.refuses_commits = False


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, result = self.route(urlsplit(self.path).path, body)
        text = json.dumps(result).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_POST = do_PUT = answer

    def route(self, path, body):
        hub = self.server
        if path.startswith("/large/"):
            hub.large_files[path.removeprefix("/large/")] = body
            return 200, {}
        role = TOKENS.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        if role is None:
            return 401, {"error": "Invalid credentials"}
        if path == "/api/whoami-v2":
            token = {"accessToken": {"role": role}}
            return 200, {"name": "me", "orgs": [{"name": "team"}], "auth": token}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for entry in objects:
                entry["actions"] = {"upload": {"href": f"{hub.address}/large/{entry['oid']}"}}
            return 200, {"objects": objects}
        owner, name, *action = path.removeprefix("/api/models/").split("/")
        if f"{owner}/{name}" not in hub.repositories:
            return 404, {"error": "Repository not found"}
        return self.in_repository(f"{owner}/{name}", action[0] if action else "", body)

    def create(self, request):
        name = f"{request['organization']}/{request['name']}"
        result = {"url": f"{self.server.address}/{name}"}
        if name in self.server.repositories:
            return 409, result
        is_private = request.get("private") or request.get("visibility") == "private"
        self.server.repositories[name] = {"private": is_private, "files": {}}
        return 200, result

    def in_repository(self, name, action, body):
        repository = self.server.repositories[name]
        files = repository["files"]
        if action == "tree":
            return 200, [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files]
        if action == "preupload":
            modes = json.loads(body)["files"]
            for entry in modes:
                is_large = entry["path"].endswith((".gguf", ".safetensors"))
                entry.update(uploadMode="lfs" if is_large else "regular", shouldIgnore=False)
            return 200, {"files": modes}
        if action != "commit":
            return 200, {"id": name, "private": repository["private"], "sha": "0" * 40}
        if self.server.refuses_commits:
            return 400, {"error": "Out of storage"}
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        return 200, {"commitUrl": f"{self.server.address}/{name}/commit/1", "commitOid": "1" * 40}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        # The client has read HF_ENDPOINT and the other variables when it was imported.
        constants = huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setenv("HF_TOKEN", WRITING_TOKEN)
        assert huggingface_hub.HfApi().endpoint == server.address
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_an_upload_is_private_unless_it_is_asked_to_be_public(hub, model_folder, capsys):
    treadle.export(model_folder, "gguf", format="gguf", push="tickets")
    treadle.export(model_folder, "plain", push="team/open", public=True)
    assert hub.repositories == {
        "me/tickets": {"private": True, "files": files_in("gguf")},
        "team/open": {"private": False, "files": files_in("plain")},
    }
    capsys.readouterr()
    treadle.export("gguf", push="tickets", public=True)
    assert hub.repositories["me/tickets"]["private"]
    assert "was private already" in capsys.readouterr().err


def test_what_cannot_be_uploaded_is_refused_before_anything_is_written(
    hub, model_folder, monkeypatch
):
    hub.repositories["me/open"] = {"private": False, "files": {}}
    adapted = peft.get_peft_model(tiny.model(), peft.LoraConfig(target_modules=["q_proj"]))
    adapted.active_peft_config.base_model_name_or_path = model_folder
    adapted.save_pretrained("adapter", save_embedding_layers=False)

    def refused(message, model=model_folder, out="out", **options):
        with pytest.raises(treadle.UserError, match=message):
            treadle.export(model, out, **{"push": "new"} | options)

    refused("me/open is public on the Hub", push="open")
    refused("takes NAME or OWNER/NAME", push="a/b/c")
    refused("cannot create other/new. Your owners: me, team", push="other/new")
    refused("Name a new one with --out", out=None)
    refused("must be a new or empty one", out=".")
    refused("nobody can load from the Hub", model="adapter", adapter=True)
    refused("Add --push NAME", push=None, public=True)
    monkeypatch.setenv("HF_TOKEN", READING_TOKEN)
    refused("a token that may write")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    refused("cannot use the Hub")
    monkeypatch.delenv("HF_TOKEN")
    refused("needs a login")
    assert hub.repositories == {"me/open": {"private": False, "files": {}}}
    assert not Path("out").exists()


def test_a_failed_upload_can_be_repeated_and_replaces_older_weights(hub, model_folder):
    older = {"model-00001-of-00002.safetensors": b"", "adapter_config.json": b"", "notes.md": b""}
    hub.repositories["me/tickets"] = {"private": True, "files": older}
    hub.refuses_commits = True
    with pytest.raises(treadle.RunFailed, match=r"again: treadle export out --push me/tickets$"):
        treadle.export(model_folder, "out", push="tickets")
    written = files_in("out")

    hub.refuses_commits = False
    with pytest.raises(treadle.UserError, match="holds an export already"):
        treadle.export(model_folder, "out", push="tickets")
    treadle.export("out", push="me/tickets")
    assert hub.repositories["me/tickets"]["files"] == written | {"notes.md": b""}
    assert files_in("out") == written
