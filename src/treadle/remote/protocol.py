"""Every message between a run and its remote workers. The worker makes all the requests.

    route       request        reply
    knock       Message        Message          Is the token right, and the version?
    join        JoinRequest    JoinReply        What should the worker build?
    heartbeat   Heartbeat      HeartbeatReply   Here are results. What is there to sample?
    listing     DigestList     BlockListing     Which blocks make up these blobs, and who has them?
    blocks      DigestList     raw bytes
    leave       LeaveRequest   Message

A message travels as JSON, compressed with zstandard. Nothing is ever unpickled.
"""

import io
from importlib.metadata import version
from typing import Annotated, Any, NamedTuple, TypeVar

import zstandard
from pydantic import BaseModel, ConfigDict, Field

from treadle.remote.settings import MAX_PORT, Price
from treadle.runtime.groups import Work
from treadle.runtime.system.http import BodyTooLarge

PROTOCOL = "2"

# These are headers, so that they can be read even if the two sides' messages differ.
NAME_HEADER = "treadle-name"
PROTOCOL_HEADER = "treadle-protocol"
RELEASE_HEADER = "treadle-version"
VERSION_HEADERS = {PROTOCOL_HEADER: PROTOCOL, RELEASE_HEADER: version("treadle")}

# The most digests in one request.
MAX_DIGESTS = 4096
# A blob's blocks alternate between this many stripes, and each stripe has a tree of relays.
STRIPES = 2
MAX_HEARTBEAT_PAUSE = 60  # seconds

# The SHA-256 of some bytes, which is also their name.
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Message(BaseModel):
    """The base of all messages. As it stands, it is the message that says nothing."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


MessageT = TypeVar("MessageT", bound=Message)


def encode(message: Message) -> bytes:
    """Return a message as the body of a request or a reply."""
    return zstandard.compress(message.model_dump_json().encode())


def decode(message_type: type[MessageT], body: bytes, limit: int) -> MessageT:
    """Return the message in a body, or raise ValueError if it is malformed.

    A small body can unpack to a huge one, so it is refused once it has passed `limit` bytes.
    """
    reader = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(body))
    try:
        text = reader.read(limit + 1)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    if len(text) > limit:
        raise BodyTooLarge
    return message_type.model_validate_json(text)


# Joining and leaving


class RelayRegistration(Message):
    """How other workers can reach a worker that passes weights on.

    It has no host. That is where the worker calls from, so it cannot point others at a third party.
    """

    port: int = Field(ge=1, le=MAX_PORT)
    certificate: str = Field(max_length=4096)


class JoinRequest(Message):
    """What a worker says about itself. Its name is in a header."""

    price: Price = 0.0  # an hour
    relay: RelayRegistration | None = None


class WorkerSetup(Message):
    """What a worker builds itself from."""

    # Only the domain reads these.
    settings: dict[str, Any]
    # The model's files, by relative path.
    files: dict[str, Digest]


class JoinReply(Message):
    """All that a worker needs in order to begin."""

    # It tells this process from any other that joins under the same name.
    session: str
    setup: WorkerSetup
    # Workers show this to each other's relays, so that no relay sees a worker's own token.
    relay_token: str
    max_upload_bytes: int


class LeaveRequest(Message):
    """A worker's notice that it stops, so that its leases need not wait for the timeout."""

    session: str


# Sampling


class ManifestOffer(Message):
    """The versions that may be sampled with, each as the list of its blobs."""

    # A step would not do as an id, because steps repeat after a restart, with other weights.
    id: int
    manifests: list[Any]


class AttemptSpec(Message):
    """A lease, as one worker is given it. Another worker's attempt at that lease has another id."""

    id: int
    work: Work
    # The oldest version of the weights that may sample it.
    version: int
    # The domain's description of what to sample.
    note: Any


class Heartbeat(Message):
    """A worker's whole state. As it is whole, a request or a reply can be lost or come twice."""

    session: str
    # The id of the newest offer that the worker has heard of.
    seen_offer: int | None = None
    # The id of the offer whose weights it samples with.
    loaded_offer: int | None = None
    # The attempts that it knows of.
    attempt_ids: list[int] = []
    # The payloads of finished attempts, by id.
    results: dict[int, Any] = {}


class HeartbeatReply(Message):
    """What the worker should do from now on."""

    # It is left out if the worker has seen it.
    offer: ManifestOffer | None = None
    new_attempts: list[AttemptSpec] = []
    # All attempts that are still wanted, the new ones too. The worker aborts any other.
    attempt_ids: list[int] = []
    # Seconds until the next heartbeat, unless the worker has something to report sooner.
    pause: float = Field(0.0, ge=0, le=MAX_HEARTBEAT_PAUSE)
    is_parked: bool = False
    has_ended: bool = False


# Downloading


class DigestList(Message):
    """The blobs that a worker wants listed, or the blocks that it wants sent."""

    digests: list[Digest] = Field(max_length=MAX_DIGESTS)


class BlockInfo(NamedTuple):
    """One block of a blob."""

    digest: Digest
    size: int  # bytes


class RelayAddress(Message):
    """Where a relay is, and the certificate that it has to show."""

    url: str
    certificate: str


class BlockListing(Message):
    """What a worker has to download, and from whom."""

    # Each blob's blocks, in order. A blob that the run no longer has is left out.
    blobs: dict[Digest, list[BlockInfo]]
    # For each stripe, the relays to ask in turn. The coordinator comes after them.
    relays: list[list[RelayAddress]]
