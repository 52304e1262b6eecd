"""What a saved policy is, apart from its weights. Reading it needs no torch."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from treadle.control.settings import POLICY_FILE, NetworkSettings
from treadle.control.spaces import Team
from treadle.errors import UserError

FORMAT = 1


class Description(NamedTuple):
    teams: Mapping[str, Team]
    network: NetworkSettings

    def write(self, folder: Path, encoder_name: str | None) -> None:
        network = self.network.model_dump(exclude={"encoder", "device"}) | {"encoder": encoder_name}
        teams = {name: asdict(team) for name, team in self.teams.items()}
        (folder / POLICY_FILE).write_text(
            json.dumps({"format": FORMAT, "network": network, "teams": teams})
        )

    @classmethod
    def read(cls, folder: Path) -> "Description":
        try:
            saved = json.loads((folder / POLICY_FILE).read_text())
            if saved["format"] != FORMAT:
                raise UserError(
                    f"{folder} is not in format {FORMAT}, which this version reads. Upgrade Treadle."
                )
            teams = TypeAdapter(dict[str, Team]).validate_python(saved["teams"])
            return cls(teams, NetworkSettings(**saved["network"]))
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise damaged(folder, error) from None

    def with_network(self, **changes: Any) -> "Description":
        return self._replace(network=self.network.model_copy(update=changes))


def damaged(folder: Path, error: Exception) -> UserError:
    return UserError(
        f"The model in {folder} is damaged or incomplete ({error!r:.200}). Copy the whole folder again."
    )


def refuse_misfit(
    teams: Mapping[str, Team], others: Mapping[str, Team], whose: str, where: str
) -> None:
    """Unless the actors of `teams` find their inputs and their actions among the `others`' parts."""
    if teams.keys() != others.keys():
        raise UserError(
            f"{whose} plays {', '.join(teams)}, and {where} there is {', '.join(others)}."
        )
    for name, team in teams.items():
        for key, part in (team.observations | {"": team.actions}).items():
            found = others[name].parts.get(key) if key else others[name].actions
            if not (found and part.is_like(found)):
                raise UserError(
                    f"{whose}'s {f'input {key!r}' if key else 'action space'} is {part.text}, and {where} it is "
                    f"{found.text if found else 'missing'}."
                )
