"""All that crosses the wire. A request or an answer is JSON, compressed with zstandard; only blocks are raw."""

import io
from importlib.metadata import version
from typing import Annotated, Any, TypeVar

import zstandard
from pydantic import BaseModel, ConfigDict, Field

from treadle.remote.settings import Price
from treadle.runtime.groups import Work
from treadle.runtime.http import TooLarge

# Headers, since they can be read whatever has become of the messages.
PROTOCOL_HEADER, VERSION_HEADER, NAME_HEADER = "treadle-protocol", "treadle-version", "treadle-name"
PROTOCOL, VERSION = "1", version("treadle")
GREETING = {PROTOCOL_HEADER: PROTOCOL, VERSION_HEADER: VERSION}
MOST_DIGESTS = 4096  # in one request
STRIPES = 2

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
M = TypeVar("M", bound="Message")


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def encode(message: Message) -> bytes:
    return zstandard.compress(message.model_dump_json().encode())


def decode(kind: type[M], raw: bytes, limit: int) -> M:
    """Raises TooLarge or ValueError."""
    try:
        text = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(raw)).read(limit + 1)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    if len(text) > limit:
        raise TooLarge
    return kind.model_validate_json(text)


class Relay(Message):
    """Its host is where it calls from, so that no worker can point the others at a third party."""

    port: int = Field(ge=1, le=65535)
    certificate: str = Field(max_length=4096)


class Hello(Message):
    price: Price = 0.0
    relay: Relay | None = None


class Farewell(Message):
    session: str


class Setup(Message):
    """What a worker builds itself from."""

    settings: dict[str, Any]  # only the domain reads them
    files: dict[str, Digest]  # by relative path


class Welcome(Message):
    session: str
    setup: Setup
    relay_token: str
    upload_bytes: int


class Offer(Message):
    id: int  # steps repeat after a restart, with other weights
    manifests: list[Any]


class Ticket(Message):
    """A lease, as one worker has it."""

    id: int
    work: Work
    version: int
    note: Any


class Heartbeat(Message):
    """It tells the worker's whole state, so that a request or an answer can be lost or come twice."""

    session: str
    seen: int | None = None  # the offer that it has heard of last
    held: int | None = None  # the one that it samples with
    tickets: list[int] = []
    results: dict[int, Any] = {}  # by ticket


class HeartbeatReply(Message):
    offer: Offer | None = None
    tickets: list[Ticket] = []  # new ones
    keep: list[int] = []  # any other is void
    pause: float = Field(0.0, ge=0, le=60)  # seconds until the next turn, unless it has news
    is_parked: bool = False
    has_ended: bool = False


class Wanted(Message):
    digests: list[Digest] = Field(max_length=MOST_DIGESTS)


class Source(Message):
    url: str
    certificate: str


class Listing(Message):
    blobs: dict[
        Digest, list[tuple[Digest, int]]
    ]  # each one's blocks, with their sizes. One that is gone is left out
    sources: list[list[Source]]  # for each stripe, the relays to ask in turn


class Reply(Message):
    text: str
    is_finished: bool
    tokens: list[Annotated[int, Field(ge=0)]]
    logprobs: list[Annotated[float, Field(ge=-1e4, le=0)]]


class Shared(Message):
    """A group, as the other runs of a swarm get it."""

    prompt: Digest
    vocabulary: Digest
    replies: list[Reply] = Field(min_length=2, max_length=1024)


class Since(Message):
    serial: int = 0


class News(Message):
    serial: int
    groups: list[Shared]
