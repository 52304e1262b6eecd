"""A worker's server, which passes blocks on while later ones are still arriving."""

import asyncio
import datetime
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from treadle.remote.blocks import BlockStore
from treadle.remote.protocol import Relay, Wanted
from treadle.remote.service import Caller, Route, Service
from treadle.remote.tokens import TokenAuth

NOTICE_SECONDS = 1.5  # by which another worker may hear of a version sooner
POLL_SECONDS = 0.005


class RelayServer(Service):
    """It always has TLS, with a certificate of its own making, which the others get from the coordinator."""

    def __init__(self, store: BlockStore, address: str) -> None:
        self._store, (certificate, key) = store, self_signed()
        with tempfile.TemporaryDirectory() as folder:
            (pem := Path(folder, "relay.pem")).write_text(certificate + key)
            super().__init__(
                {"blocks": Route(Wanted, self._blocks)}, TokenAuth(key), address, str(pem), None
            )
        self.card = Relay(port=self.port, certificate=certificate)

    def open_to(self, token: str) -> None:
        self._door = TokenAuth(token)

    async def _blocks(self, _: Caller, wanted: Wanted) -> AsyncIterator[bytes]:
        """It ends early at a block that this worker has no use for itself."""
        for digest in wanted.digests:
            deadline = time.monotonic() + NOTICE_SECONDS
            while True:
                is_coming = digest in self._store.expected or time.monotonic() < deadline
                if (data := self._store.get(digest)) is not None:
                    break
                if not is_coming:
                    return
                await asyncio.sleep(POLL_SECONDS)
            yield data


def self_signed(*names: x509.GeneralName) -> tuple[str, str]:
    """A certificate and its key, in PEM."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, year = x509.Name.from_rfc4514_string("CN=treadle"), datetime.timedelta(365)
    draft = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - year, now + year
    )
    draft = (
        draft.add_extension(x509.SubjectAlternativeName(names), critical=False) if names else draft
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return draft.sign(key, hashes.SHA256()).public_bytes(pem).decode(), secret.decode()
