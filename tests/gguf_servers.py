"""Starts the real llama-server and Ollama on loopback."""

import os
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

PATIENCE_SECONDS = 120


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self, client, environment):
        self.client = client
        self.environment = environment

    def post(self, path, **body):
        response = self.client.post(path, json=body)
        assert response.is_success, response.text
        return response.json()

    def chat(self, text, **body):
        """The reply to a user's text, through the OpenAI API that they all have."""
        messages = [{"role": "user", "content": text}]
        return self.post("/v1/chat/completions", messages=messages, **body)["choices"][0]


@contextmanager
def serving(command, port, ready_path, variables=None, folder=None):
    environment = os.environ | (variables or {})
    address = f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        httpx.Client(base_url=address, timeout=PATIENCE_SECONDS, trust_env=False) as client,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=folder) as process,
    ):
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not is_ready(client, ready_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()[-3000:]}")
                time.sleep(0.02)
            yield Server(client, environment)
        finally:
            # Ollama then ends the processes that it has started.
            process.terminate()


def is_ready(client, path):
    with suppress(httpx.TransportError):
        return client.get(path).is_success
    return False


def llama_server(command, folder=None):
    """Run a command such as a model card has, on a free port and in one thread."""
    port = free_port()
    where = ["--host", "127.0.0.1", "--port", str(port), "--offline", "--threads", "1"]
    return serving([*map(str, command), *where], port, "/health", folder=folder)


@contextmanager
def ollama():
    """A server with no models, whose home is a temporary folder."""
    port = free_port()
    with tempfile.TemporaryDirectory() as home:
        variables = {
            "HOME": home,
            "OLLAMA_MODELS": f"{home}/models",
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
        }
        with serving(["ollama", "serve"], port, "/api/version", variables) as server:
            yield server


def create_in_ollama(server, name, folder):
    command = ["ollama", "create", name, "-f", str(Path(folder, "Modelfile"))]
    done = subprocess.run(
        command, env=server.environment, capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    assert done.returncode == 0, done.stderr
