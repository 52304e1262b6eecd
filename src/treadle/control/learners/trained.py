"""Reads and writes a model folder's weights. Tensors are named `TEAM/KEY`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from treadle.control.description import PolicyDescription, damaged_model_error
from treadle.control.learners.registry import build_actors
from treadle.control.networks.actor import Actor
from treadle.control.networks.inputs import Tensors
from treadle.control.policy import Policy
from treadle.control.ranges import Ranges, read_ranges
from treadle.errors import UserError

ACTORS_FILE = "policy.safetensors"
CRITICS_FILE = "critic.safetensors"


def merge_teams(tensors_by_team: Mapping[str, Tensors]) -> Tensors:
    """Return all teams' tensors, named `TEAM/KEY`."""
    merged = {}
    for team, tensors in tensors_by_team.items():
        for key, tensor in tensors.items():
            merged[f"{team}/{key}"] = tensor
    return merged


def team_tensors(merged: Tensors, team: str) -> Tensors:
    """Return one team's tensors, without its name in theirs."""
    prefix = f"{team}/"
    return {
        key.removeprefix(prefix): tensor for key, tensor in merged.items() if key.startswith(prefix)
    }


def actor_tensors(actors: Mapping[str, Actor]) -> Tensors:
    """Return views of the actors' weights, so that writing into them changes the actors."""
    return merge_teams({team: actor.state_dict() for team, actor in actors.items()})


def write_weights(folder: Path, actors: Tensors, critics: Tensors) -> None:
    """Write the actors' weights, and the critics' if there are any."""
    _write_copies(actors, folder / ACTORS_FILE)
    if critics:
        _write_copies(critics, folder / CRITICS_FILE)


def _write_copies(tensors: Tensors, path: Path) -> None:
    # The weights are views of an optimiser's flat tensor, and safetensors refuses shared memory.
    save_file({key: tensor.cpu().clone() for key, tensor in tensors.items()}, path)


@dataclass(frozen=True)
class TrainedPolicy:
    """What a model folder holds, in a form that can go to another process."""

    folder: Path
    description: PolicyDescription
    actors: Tensors
    critics: Tensors
    ranges: Mapping[str, Ranges]  # by team

    @classmethod
    def read(cls, folder: Path, description: PolicyDescription) -> "TrainedPolicy":
        """Read a model folder's weights, or raise `UserError` if they are damaged."""
        ranges = read_ranges(folder, description.teams)
        try:
            critics = {}
            if (folder / CRITICS_FILE).exists():
                critics = load_file(folder / CRITICS_FILE)
            return cls(folder, description, load_file(folder / ACTORS_FILE), critics, ranges)
        except (OSError, SafetensorError) as error:
            raise damaged_model_error(folder, error) from None

    def refuse_another_encoder(self, actors: Mapping[str, Actor]) -> None:
        """Raise `UserError` unless these weights fit the actors, apart from their heads.

        The heads may differ, since the actors may be another algorithm's.
        """
        differences = _shapes_before_head(actor_tensors(actors)) ^ _shapes_before_head(self.actors)
        if differences:
            name, _ = min(differences)
            raise UserError(
                f"The encoder is not the one that {self.folder} was trained with: {name} differs."
            )

    def policy(self) -> Policy:
        """Return a policy with these weights."""
        teams, network = self.description
        actors = build_actors(teams, network)
        self.refuse_another_encoder(actors)
        for key, tensor in actor_tensors(actors).items():
            tensor.copy_(self.actors[key])
        return Policy(teams, network, actors, self.ranges)


def _shapes_before_head(tensors: Tensors) -> set[tuple[str, torch.Size]]:
    """Return the name and the shape of each tensor that does not depend on the head."""
    shapes = set()
    for name, tensor in tensors.items():
        if "/head." in name:
            continue
        if "/body." in name:
            # Only a layer's inputs count, since the last one has as many outputs as the head needs.
            shapes.add((name, tensor.shape[1:]))
        else:
            shapes.add((name, tensor.shape))
    return shapes
