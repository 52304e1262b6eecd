"""A model folder's weights. Tensors are named `TEAM/KEY`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from treadle.control.description import Description, damaged
from treadle.control.networks.actor import Actor, build_actors
from treadle.control.networks.inputs import Tensors
from treadle.control.policy import Policy
from treadle.errors import UserError

ACTORS, CRITICS = "policy.safetensors", "critic.safetensors"


def of_all_teams(by_team: Mapping[str, Tensors]) -> Tensors:
    return {f"{team}/{key}": tensor for team, own in by_team.items() for key, tensor in own.items()}


def of_team(tensors: Tensors, team: str) -> Tensors:
    return {
        key.removeprefix(f"{team}/"): tensor
        for key, tensor in tensors.items()
        if key.startswith(f"{team}/")
    }


def actor_tensors(actors: Mapping[str, Actor]) -> Tensors:
    """Views, not copies."""
    return of_all_teams({team: actor.state_dict() for team, actor in actors.items()})


def write_weights(folder: Path, actors: Tensors, critics: Tensors) -> None:
    for file, tensors in ((ACTORS, actors), (CRITICS, critics)):
        if tensors:
            save_file({key: tensor.cpu().clone() for key, tensor in tensors.items()}, folder / file)


@dataclass(frozen=True)
class Trained:
    """What a model folder holds, in a form that can go to another process."""

    folder: Path
    description: Description
    actors: Tensors
    critics: Tensors

    @classmethod
    def read(cls, folder: Path, description: Description) -> "Trained":
        try:
            critics = load_file(folder / CRITICS) if (folder / CRITICS).exists() else {}
            return cls(folder, description, load_file(folder / ACTORS), critics)
        except (OSError, SafetensorError) as error:
            raise damaged(folder, error) from None

    def refuse_another_encoder(self, actors: Mapping[str, Actor]) -> None:
        """The actors may be another algorithm's."""
        if differing := _shapes_before_the_head(actor_tensors(actors)) ^ _shapes_before_the_head(
            self.actors
        ):
            raise UserError(
                f"The encoder is not the one that {self.folder} was trained with: {min(differing)[0]} differs."
            )

    def policy(self) -> Policy:
        self.refuse_another_encoder(actors := build_actors(*self.description))
        for key, tensor in actor_tensors(actors).items():
            tensor.copy_(self.actors[key])
        return Policy(*self.description, actors)


def _shapes_before_the_head(tensors: Tensors) -> set[tuple[str, torch.Size]]:
    """Of the body's layers only the inputs count, since the last one is as wide as the head."""
    return {
        (key, t.shape[1:] if "/body." in key else t.shape)
        for key, t in tensors.items()
        if "/head." not in key
    }
