"""Issues and revokes the tokens that let one worker join under its own name."""

import re

from treadle.config.files import StrPath
from treadle.errors import UserError
from treadle.remote.settings import WORKER_NAME_PATTERN
from treadle.remote.tokens import name_in, read_token, revoke, token_for
from treadle.runtime.settings import user_path
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.storage.step_log import StepLog


def issue_token(name: str) -> str:
    """Return a token for the worker of that name, made from the run's `TREADLE_TOKEN`."""
    secret = read_token()
    if name_in(secret):
        raise UserError("TREADLE_TOKEN holds a worker's own token. Only the run's can make others.")
    return token_for(_checked(name), secret)


def revoke_token(name: str, run: StrPath) -> bool:
    """Bar a worker from a run. Return whether it has joined since the run was last started."""
    folder = RunFolder(user_path(run))
    if not folder.is_run():
        raise UserError(f"{run} is not a run folder. Check the path.")
    revoke(_checked(name), folder.revoked)
    return any(worker["name"] == name for worker in StepLog(folder.workers).read())


def _checked(name: str) -> str:
    if not re.fullmatch(WORKER_NAME_PATTERN, name):
        raise UserError(
            f"A worker cannot be called '{name}'. "
            "Use up to 64 letters, digits, dashes and underscores."
        )
    return name
