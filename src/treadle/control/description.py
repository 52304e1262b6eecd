"""Describes a saved policy, apart from its weights. Reading that needs no torch."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from treadle.control.settings import POLICY_FILE, NetworkSettings
from treadle.control.spaces import Space, Team
from treadle.errors import UserError

FORMAT = 1


class PolicyDescription(NamedTuple):
    """All that is needed to build a policy's actors."""

    teams: Mapping[str, Team]
    network: NetworkSettings

    def write(self, folder: Path, encoder_name: str | None) -> None:
        """Write it into a model folder, with the name by which the user's encoder is found."""
        network = self.network.model_dump(exclude={"encoder", "device"})
        network["encoder"] = encoder_name
        teams = {name: asdict(team) for name, team in self.teams.items()}
        saved = {"format": FORMAT, "network": network, "teams": teams}
        (folder / POLICY_FILE).write_text(json.dumps(saved))

    @classmethod
    def read(cls, folder: Path) -> "PolicyDescription":
        """Read it from a model folder, or raise `UserError` if it is damaged or too new."""
        try:
            saved = json.loads((folder / POLICY_FILE).read_text())
            if saved["format"] != FORMAT:
                raise UserError(
                    f"{folder} is not in format {FORMAT}, which this version reads. "
                    "Upgrade Treadle."
                )
            teams = TypeAdapter(dict[str, Team]).validate_python(saved["teams"])
            return cls(teams, NetworkSettings(**saved["network"]))
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise damaged_model_error(folder, error) from None

    def with_network(self, **changes: Any) -> "PolicyDescription":
        """Return a copy in which these network settings are changed."""
        return self._replace(network=self.network.model_copy(update=changes))


def damaged_model_error(folder: Path, error: Exception) -> UserError:
    """Return the error for a model folder that could not be read."""
    return UserError(
        f"The model in {folder} is damaged or incomplete ({error!r:.200}). "
        "Copy the whole folder again."
    )


def check_spaces_match(
    teams: Mapping[str, Team], others: Mapping[str, Team], whose: str, where: str
) -> None:
    """Raise `UserError` unless actors for `teams` find their inputs and actions in `others`.

    `whose` and `where` name the two sides in the message, such as "The guide" and "here".
    """
    if teams.keys() != others.keys():
        raise UserError(
            f"{whose} plays {', '.join(teams)}, and {where} there is {', '.join(others)}."
        )
    for name, team in teams.items():
        other = others[name]
        for key, part in team.unlimited.observations.items():
            _refuse_unless_alike(part, other.parts.get(key), f"{whose}'s input {key!r}", where)
        _refuse_unless_alike(team.actions, other.actions, f"{whose}'s action space", where)


def _refuse_unless_alike(space: Space, other: Space | None, what: str, where: str) -> None:
    if other is None:
        raise UserError(f"{what} is {space.text}, and {where} it is missing.")
    if not space.is_like(other):
        raise UserError(f"{what} is {space.text}, and {where} it is {other.text}.")
