"""What a saved policy is, apart from its weights. Reading it needs no torch."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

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
        (folder / POLICY_FILE).write_text(json.dumps({"format": FORMAT, "network": network, "teams": teams}))

    @classmethod
    def read(cls, folder: Path) -> "Description":
        saved = json.loads((folder / POLICY_FILE).read_text())
        if saved["format"] != FORMAT:
            raise UserError(f"{folder} is not in format {FORMAT}, which this version reads. Upgrade Treadle.")
        return cls(TypeAdapter(dict[str, Team]).validate_python(saved["teams"]), NetworkSettings(**saved["network"]))


def refuse_misfit(teams: Mapping[str, Team], others: Mapping[str, Team], whose: str, where: str) -> None:
    """Unless the actors of `teams` find their inputs and their actions among the `others`' parts."""
    if teams.keys() != others.keys():
        raise UserError(f"{whose} plays {', '.join(teams)}, and {where} there is {', '.join(others)}.")
    for name, team in teams.items():
        for key, part in (team.observations | {"": team.actions}).items():
            found = others[name].parts.get(key) if key else others[name].actions
            if not (found and part.is_like(found)):
                raise UserError(
                    f"{whose}'s {f'input {key!r}' if key else 'action space'} is {part.text}, and {where} it is "
                    f"{found.text if found else 'missing'}."
                )
