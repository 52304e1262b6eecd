"""A worker's own server, which passes blocks on to other workers while later ones still arrive."""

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
from treadle.remote.protocol import DigestList, RelayRegistration
from treadle.remote.service import Caller, Route, Service
from treadle.remote.tokens import TokenAuth

# Another worker may hear of a version, and ask for its blocks, this long before this one hears.
HEAD_START_SECONDS = 1.5
POLL_SECONDS = 0.005


class RelayServer(Service):
    """Serves the blocks in a worker's store.

    It always uses TLS, with a certificate that it makes itself. The other workers get that from
    the coordinator.
    """

    def __init__(self, store: BlockStore, address: str) -> None:
        self._store = store
        certificate, key = self_signed()
        routes = {"blocks": Route(DigestList, self.stream_blocks)}
        # Nobody else has the private key, so nobody gets in until `accept_token` is called.
        auth = TokenAuth(key)
        with tempfile.TemporaryDirectory() as folder:
            pem_file = Path(folder, "relay.pem")
            pem_file.write_text(certificate + key)
            super().__init__(routes, auth, address, cert=str(pem_file), key=None)
        self.registration = RelayRegistration(port=self.port, certificate=certificate)

    def accept_token(self, token: str) -> None:
        """Let in the workers that show this token, which the coordinator has given to all."""
        self.auth = TokenAuth(token)

    async def stream_blocks(self, caller: Caller, request: DigestList) -> AsyncIterator[bytes]:
        """Yield the blocks as they arrive. Stop at one that this worker is not downloading."""
        for digest in request.digests:
            data = await self._wait_for_block(digest)
            if data is None:
                return
            yield data

    async def _wait_for_block(self, digest: str) -> bytes | None:
        deadline = time.monotonic() + HEAD_START_SECONDS
        while True:
            # This comes first, or a download that ended between the two looks would be missed.
            may_still_come = digest in self._store.expected or time.monotonic() < deadline
            data = self._store.get(digest)
            if data is not None or not may_still_come:
                return data
            await asyncio.sleep(POLL_SECONDS)


def self_signed(*names: x509.GeneralName) -> tuple[str, str]:
    """Return a new certificate for those host names, and its private key, both in PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string("CN=treadle")
    now = datetime.datetime.now(datetime.UTC)
    year = datetime.timedelta(days=365)
    builder = x509.CertificateBuilder(
        issuer_name=subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # Another machine's clock may be behind.
        not_valid_before=now - year,
        not_valid_after=now + year,
    )
    if names:
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    certificate = builder.sign(key, hashes.SHA256())

    certificate_pem = certificate.public_bytes(serialization.Encoding.PEM)
    key_pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate_pem.decode(), key_pem.decode()
