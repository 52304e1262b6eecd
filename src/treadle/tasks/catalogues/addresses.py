"""Checks the address of a server that is part of a task's name."""

from urllib.parse import urlsplit

from treadle.errors import UserError


def refuse_login_or_query(url: str, remedy: str) -> None:
    """Refuse an address that may hold a secret. The message does not repeat it."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise UserError("task: the server's address is no URL. Check it.") from None
    if "@" in parts.netloc or parts.query:
        raise UserError(
            "task: a task's name is stored as it is, so it must hold no login and no query. "
            + remedy
        )
