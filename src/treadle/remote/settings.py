"""The settings of a run that remote workers join, and those of such a worker."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from treadle.runtime.settings import LOOPBACK, CommaSeparated, Device, Settings
from treadle.tasks.settings import PathOrValue

# What a worker may be called.
WORKER_NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$"
# HOST:PORT, where a host in IPv6 stands in brackets.
ADDRESS_PATTERN = r"(?:\[(?P<ipv6>.+)\]|(?P<host>[^:/]+)):(?P<port>\d{1,5})"
MAX_PORT = 65535


def host_and_port(address: str) -> tuple[str, int]:
    """Split an address such as `127.0.0.1:7000` or `[::1]:7000`, or raise ValueError."""
    match = re.fullmatch(ADDRESS_PATTERN, address)
    if match is None or int(match["port"]) > MAX_PORT:
        raise ValueError(
            "write HOST:PORT, such as 127.0.0.1:7000, or 0.0.0.0:7000 for every interface"
        )
    port = int(match["port"])
    if match["ipv6"]:
        return match["ipv6"], port
    return match["host"], port


def _checked_address(address: str) -> str:
    host_and_port(address)
    return address


Address = Annotated[str, AfterValidator(_checked_address)]
Name = Annotated[str, Field(pattern=WORKER_NAME_PATTERN)]
Price = Annotated[float, Field(ge=0, le=1e6)]


class RemoteSettings(Settings):
    """Remote workers"""

    timeout: float = Field(60.0, gt=0)
    """Seconds that a worker may be silent before its rows go to others."""
    headroom: float = Field(0.1, ge=0)
    """The share of capacity that stays active beyond what the learner needs. Other workers with a
    price are parked."""
    prices: dict[Name, Price] = {}
    """What workers cost an hour, by name, whatever they say themselves."""
    upload_mb: float = Field(64.0, gt=0)
    """The most that a worker may send at once, before compression."""
    verify_tolerance: float = Field(1.0, gt=0)
    """With `verify`, a group is rejected if its distance from the coordinator's own computation is
    above this."""


class RemoteRunSettings(Settings):
    """Across the internet"""

    listen: Address | None = None
    """HOST:PORT for `treadle worker` to join. Both need `TREADLE_TOKEN`. Nothing samples here
    without `workers`."""
    verify: bool | None = None
    """Check that remote workers sampled from the model; by default beyond loopback. `false` says
    they are trusted."""
    publish_every: int = Field(1, ge=1)
    """Steps between the versions that workers get; at most `staleness` + 1."""
    remote: RemoteSettings = Field(default_factory=RemoteSettings)
    tls_cert: Annotated[str | None, PathOrValue] = None
    """The certificate for `listen` and `share_at`, as a PEM file."""
    tls_key: Annotated[str | None, PathOrValue] = None
    """Its private key, unless that is in the same file."""
    plain_http: bool = False
    """Go without TLS beyond loopback. Anyone on the way can then read the token, the rows and the
    weights."""

    @property
    def verifies(self) -> bool:
        """Say whether workers are verified. By default they are if other machines can join."""
        if self.verify is not None:
            return self.verify
        if self.listen is None:
            return False
        host, _ = host_and_port(self.listen)
        return host not in LOOPBACK


class WorkerSettings(Settings):
    """The worker"""

    task: Annotated[list[str], CommaSeparated] = []
    """Your copy of the run's task file, which may then be run here; or a built-in task's name.
    Rewards need none."""
    name: Name | None = None
    """How the run knows this worker; by default the name in its token, or else after this
    machine."""
    price: Price = 0.0
    """What it costs an hour. A worker with a price is parked while cheaper ones suffice."""
    relay: Address | None = None
    """HOST:PORT, such as `0.0.0.0:7001`, at which it passes weights on to other workers."""
    cache: Annotated[str, PathOrValue] = "~/.cache/treadle"
    """The folder for downloads, which are resumed from it."""
    patience: float = Field(3600.0, gt=0)
    """Seconds for which it keeps trying to reach the run."""
    plain_http: bool = False
    """Allow an `http://` URL beyond loopback."""
    device: Device = "auto"
    """`cpu`, `cuda` or `cuda:N`."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """What it computes in, whatever the run's learner does."""
    threads: int | None = Field(None, ge=1)
    """Threads that it computes with; by default one for each core."""
    processes: int = Field(8, ge=1)
    """The most processes that run the task."""
