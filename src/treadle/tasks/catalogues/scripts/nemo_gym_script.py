"""Builds one of NeMo Gym's servers, which each episode calls in a process of its own.

NeMo Gym's launcher would start Ray, and give the server a port. This needs neither.
"""

import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import httpx
import yaml


def load(server: str, configuration: str | None) -> "Server":
    """Build a server with one of the files in its `configs` folder, by default the first."""
    _stand_in_for_unused_packages()
    from nemo_gym import PARENT_DIR

    folder = PARENT_DIR / "resources_servers" / server
    files = {file.stem: file for file in sorted(folder.glob("configs/*.yaml"))}
    if configuration is None:
        configuration = server if server in files else next(iter(files))
    if configuration not in files:
        sys.exit(
            f"{server} has no configuration '{configuration}'. Choose from {', '.join(files)}."
        )
    sections = yaml.safe_load(files[configuration].read_text()).values()

    settings: dict[str, Any] = {}
    example_files = []
    for section in sections:
        settings |= section.get("resources_servers", {}).get(server, {})
        agent = section.get("responses_api_agents", {}).get("simple_agent", {})
        for dataset in agent.get("datasets") or ():
            if dataset["type"] == "example":
                example_files.append(PARENT_DIR / dataset["jsonl_fpath"])
    example_files.append(folder / "data" / "example.jsonl")
    return Server(_build_app(folder, settings), next(filter(Path.exists, example_files)))


def _stand_in_for_unused_packages() -> None:
    """Provide the names that NeMo Gym imports for its launcher and its reports, and no more."""
    wandb_util = SimpleNamespace()
    stand_ins: dict[str, Any] = {
        "ray": SimpleNamespace(__version__=""),
        "wandb": SimpleNamespace(Run=object, Histogram=object, util=wandb_util),
        "wandb.util": wandb_util,
    }
    sys.modules.update(stand_ins)


def _build_app(folder: Path, settings: dict[str, Any]) -> Any:
    from nemo_gym.base_resources_server import SimpleResourcesServer
    from nemo_gym.config_types import BaseServerConfig
    from nemo_gym.server_utils import ServerClient
    from omegaconf import OmegaConf

    # A server is written to be started in its folder, and may import its neighbours.
    sys.path.insert(0, str(folder))
    module = importlib.import_module(f"resources_servers.{folder.name}.app")
    server_class: Any = next(
        value
        for value in vars(module).values()
        if isinstance(value, type)
        and value.__module__ == module.__name__
        and issubclass(value, SimpleResourcesServer)
    )
    address = {"host": "127.0.0.1", "port": 0}
    config_class = server_class.model_fields["config"].annotation
    server = server_class(
        config=config_class(**settings, **address, name=folder.name),
        server_client=ServerClient(
            head_server_config=BaseServerConfig(**address), global_config_dict=OmegaConf.create({})
        ),
    )
    app = server.setup_webserver()
    server.setup_exception_middleware(app)
    return app


class Server:
    """The methods that Treadle calls."""

    def __init__(self, app: Any, example_file: Path) -> None:
        self._example_file = example_file
        # It keeps the cookie by which the server knows the episode.
        self._client = httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://nemo-gym.invalid"
        )

    def rows(self) -> list[dict[str, Any]]:
        """Return the example rows that come with the server."""
        with self._example_file.open(encoding="utf-8") as lines:
            return [json.loads(line) for line in lines if line.strip()]

    async def post(self, route: str, body: dict[str, Any]) -> tuple[int, str]:
        """Return the status and the text of the server's response."""
        response = await self._client.post(f"/{route}", json=body)
        return response.status_code, response.text
