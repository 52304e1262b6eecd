"""Real servers on loopback: who is let in, what they may send, and how blocks get around bad relays."""

import asyncio
import itertools
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import torch
import zstandard

import treadle
from treadle.config.recipe import LanguageRecipe
from treadle.errors import RunFailed, UserError
from treadle.experimental.swarm_exchange import Exchange, News, Since
from treadle.launch.placement.remote_workers import join_command
from treadle.remote import downloader, tokens
from treadle.remote.blocks import MAX_BLOCK_BYTES, BlockStore
from treadle.remote.broadcast import ancestors
from treadle.remote.capacity import Demand
from treadle.remote.connection import Connection, Unreachable
from treadle.remote.coordinator import Coordinator
from treadle.remote.dispatch import Dispatcher
from treadle.remote.protocol import (
    PROTOCOL,
    VERSION_HEADERS,
    Heartbeat,
    HeartbeatReply,
    JoinReply,
    JoinRequest,
    LeaveRequest,
    Message,
    encode,
)
from treadle.remote.relay import RelayServer
from treadle.remote.retry import retry_while_unreachable
from treadle.remote.settings import RemoteRunSettings
from treadle.runtime.groups import TRAIN, Lease, Work
from treadle.runtime.transfer.publisher import WeightPublisher

DATA = random.Random(0).randbytes(16 * MAX_BLOCK_BYTES - 5)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setenv("TREADLE_TOKEN", "secret")
    settings = RemoteRunSettings(listen="127.0.0.1:0", remote={"upload_mb": 0.1})
    dispatcher = Dispatcher(Demand(0, 2, 0), timeout=60, headroom=0)
    coordinator = Coordinator(settings, dispatcher, Path("revoked.txt"), 2)
    Path("weights").write_bytes(DATA)
    coordinator.open({}, {"weights": Path("weights")})
    with ExitStack() as coordinator.stack:
        yield coordinator
    coordinator.close(has_ended=False)


def connect(run, name, token="secret", *, connection_type=Connection):
    return run.stack.enter_context(closing(connection_type(run.url, name, token)))


def join(connection):
    return connection.call("join", JoinRequest(), JoinReply)


def receiver(
    run, name, relay_type=RelayServer, *, store_type=BlockStore, connection_type=Connection
):
    """Join the run. Return a function that downloads its file, and a list of what that says."""
    store = store_type(Path(name))
    connection = connect(run, name, connection_type=connection_type)
    if relay_type is None:
        joined = join(connection)
    else:
        relay = run.stack.enter_context(closing(relay_type(store, "127.0.0.1:0")))
        joined = connection.call("join", JoinRequest(relay=relay.registration), JoinReply)
        relay.accept_token(joined.relay_token)
    said = []
    fetcher = downloader.Downloader(connection, store, threading.Event(), said.append)
    run.stack.callback(fetcher.close)
    fetcher.relay_token = joined.relay_token
    return lambda: b"".join(fetcher.read(joined.setup.files["weights"])), said


@pytest.mark.parametrize("count", [1, 2, 7, 8, 1000])
def test_nobody_sends_more_than_a_version_and_the_trees_are_shallow(count):
    names = list(map(str, range(count)))
    lines = [ancestors(name, names, [], stripe) for name in names for stripe in (0, 1)]
    assert max(Counter(next(iter(line), "origin") for line in lines).values()) == 2  # halves
    assert max(map(len, lines)) == count.bit_length() - 1


def test_workers_that_cannot_relay_turn_to_the_coordinator_last():
    assert [ancestors(name, ["relay"], ["a", "b"], 0) for name in "ab"] == [["relay"], []]


def test_a_mistake_about_tls_is_named(run, monkeypatch):
    url = run.url.replace("http:", "https:")
    with (
        closing(Connection(url, "a", "secret")) as connection,
        pytest.raises(UserError, match="does not answer in TLS"),
    ):
        join(connection)
    monkeypatch.setenv("SSL_CERT_FILE", "missing.pem")
    with pytest.raises(UserError, match="SSL_CERT_FILE"):
        Connection(url, "a", "secret")


@pytest.mark.parametrize(("key", "ours"), [("version", version("treadle")), ("protocol", PROTOCOL)])
def test_a_worker_of_another_version_is_told_both_and_a_peer_needs_only_the_protocol(
    run, monkeypatch, key, ours
):
    theirs = VERSION_HEADERS | {f"treadle-{key}": "99"}
    monkeypatch.setattr("treadle.remote.connection.VERSION_HEADERS", theirs)
    with pytest.raises(
        UserError, match=f"{key} {ours}, and the caller 99. Install the same version"
    ):
        treadle.worker(run.url, cache="cache")
    assert not run.dispatcher.workers

    outcome = nullcontext()
    if key == "protocol":
        outcome = pytest.raises(UserError, match=f"protocol {PROTOCOL}")
    with closing(Exchange(LanguageRecipe(share_at="127.0.0.1:0"), pytest.fail)) as exchange:
        peer = Connection(exchange.service.url, "peer", tokens.token_for("", "secret"))
        with closing(peer), outcome:
            assert peer.call("groups", Since(), News).groups == []


@pytest.mark.slow
def test_relays_spare_the_origin_and_pass_blocks_on_before_they_have_all(run, monkeypatch):
    names = ["w0", "w1", "w2", "w3"]
    all_have_begun = threading.Event()

    class WaitingStore(BlockStore):
        """Nobody gets beyond a few blocks until everybody has one."""

        def __init__(self, folder):
            super().__init__(folder)
            self.name = folder.name

        def put(self, digest, data):
            super().put(digest, data)
            counts = {name: len(list(Path(name).iterdir())) for name in names}
            if min(counts.values()):
                all_have_begun.set()
            if counts[self.name] >= 8:
                assert all_have_begun.wait(20)

    downloads = [receiver(run, name, store_type=WaitingStore)[0] for name in names]
    monkeypatch.setattr(downloader, "HOP_SECONDS", 60)
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda download: download(), downloads)) == {DATA}
    assert run.sent_bytes == len(DATA)


class Liar(RelayServer):
    async def stream_blocks(self, caller, request):
        async for block in super().stream_blocks(caller, request):
            yield block[::-1]


class Sluggard(RelayServer):
    async def stream_blocks(self, caller, request):
        async for block in super().stream_blocks(caller, request):
            for start in range(0, len(block), 100):
                yield block[start : start + 100]
                await asyncio.sleep(0.01)


class Impostor(RelayServer):
    def __init__(self, store, address):
        super().__init__(store, address)
        self.registration = self.registration.model_copy(update={"certificate": "no certificate"})


@pytest.mark.parametrize(
    ("relay", "finding"), [(Liar, "wrong block"), (Sluggard, "slow"), (Impostor, "out of reach")]
)
def test_a_bad_relay_is_gone_around(run, monkeypatch, relay, finding):
    monkeypatch.setattr(downloader, "HOP_SECONDS", 0.5)
    download, _ = receiver(run, "bad", relay)
    assert download() == DATA
    download, said = receiver(run, "good")
    assert download() == DATA
    assert finding in said[0]


def test_a_download_resumes_in_another_process_and_mends_what_is_damaged(run):
    puts = itertools.count()
    asked = []

    class CutOffStore(BlockStore):
        def put(self, digest, data):
            if next(puts) >= 10:
                raise Unreachable
            super().put(digest, data)

    class RecordingConnection(Connection):
        def stream(self, route, request, timeout):
            if route == "blocks":
                asked.extend(request.digests)
            return super().stream(route, request, timeout)

    download, _ = receiver(run, "w", None, store_type=CutOffStore)
    with pytest.raises(Unreachable):
        download()
    next(Path("w").iterdir()).write_bytes(b"torn")
    download, _ = receiver(run, "w", None, connection_type=RecordingConnection)
    assert download() == DATA
    assert len(asked) == 16 - 10 + 1


def test_patience_is_counted_from_the_last_progress():
    """Each try takes a minute and fails. The first five get some blocks."""
    tries = []

    def fail():
        tries.append(None)
        raise Unreachable

    with pytest.raises(RunFailed, match="for 150 s"):
        retry_while_unreachable(
            fail,
            patience=150,
            progress=lambda: min(5, len(tries)),
            stopping=SimpleNamespace(wait=lambda _: False),
            say=print,
            clock=lambda: 60 * len(tries),
        )
    assert len(tries) == 5 + 3


def test_workers_that_have_left_do_not_slow_the_others_down(run):
    def pause_of(name):
        connection = connect(run, name)
        session = join(connection).session
        pause = connection.call("heartbeat", Heartbeat(session=session), HeartbeatReply).pause
        connection.call("leave", LeaveRequest(session=session), Message)
        return pause

    assert len({pause_of(f"spot{number}") for number in range(15)}) == 1


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("http://127.0.0.1:7000", "http://127.0.0.1:7000"),
        ("https://0.0.0.0:7000", "https://learner:7000"),
        ("http://[::]:7000", "http://learner:7000 --plain-http"),
    ],
)
def test_the_command_that_a_run_prints_leads_to_it(monkeypatch, url, words):
    monkeypatch.setattr("socket.gethostname", lambda: "learner")
    assert join_command(url) == f"treadle worker --join {words}"


def test_tokens_are_personal_revocable_and_rate_limited(run):
    anns = tokens.token_for("ann", "secret")
    assert join(connect(run, "ann", anns)).session
    for name, token in (("ann", "wrong"), ("bob", anns), ("ann", anns[:-1]), ("../ann", "secret")):
        with pytest.raises(UserError, match="token in TREADLE_TOKEN is wrong"):
            join(connect(run, name, token))
    tokens.revoke("ann", Path("revoked.txt"))
    with pytest.raises(UserError, match="ann is barred"):
        join(connect(run, "ann", anns))

    now = [0.0]
    auth = tokens.TokenAuth("secret", clock=lambda: now[0])
    with pytest.raises(tokens.RequestRefused, match="times a second"):
        for _ in range(tokens.BURST + 1):
            auth.admit("bob", "secret")
    auth.admit("cat", "secret")
    now[0] = 1.0
    auth.admit("bob", "secret")


def test_a_result_counts_once_and_only_from_its_holder_and_a_lost_answer_is_repeated(run):
    ann = connect(run, "ann")
    bob = connect(run, "bob")
    sessions = {connection: join(connection).session for connection in (ann, bob)}
    manifest = WeightPublisher(torch.float32, 1).publish(0, {"weight": torch.zeros(1)})
    run.offer([manifest], pytest.fail)
    offer = ann.call("heartbeat", Heartbeat(session=sessions[ann]), HeartbeatReply).offer
    run.dispatcher.add(Lease(1, Work(TRAIN, 5, 0), 0, 1e9))

    def heartbeat(connection, **fields):
        request = Heartbeat(session=sessions[connection], loaded_offer=offer.id, **fields)
        return connection.call("heartbeat", request, HeartbeatReply)

    (attempt,) = heartbeat(ann).new_attempts
    assert heartbeat(ann).new_attempts == [attempt]
    assert not heartbeat(ann, attempt_ids=[attempt.id]).new_attempts
    for connection, payload in ((bob, "stolen"), (ann, "real"), (ann, "replayed")):
        assert not heartbeat(connection, results={attempt.id: payload}).attempt_ids
    assert run.uploads.get_nowait().payload == "real"
    assert run.uploads.empty()
    join(connect(run, "ann"))
    with pytest.raises(UserError, match="another process has joined as ann"):
        heartbeat(ann)


def test_malformed_and_oversized_requests_are_refused(run):
    rng = random.Random(0)
    headers = {"authorization": "Bearer secret", "treadle-name": "w", **VERSION_HEADERS}
    session = join(connect(run, "w")).session
    heartbeat = Heartbeat(
        session=session, loaded_offer=3, attempt_ids=[1], results={1: [{"a": 1.5}]}
    )
    good = heartbeat.model_dump_json().encode()
    with httpx.Client(base_url=run.url, headers=headers) as client:

        def status_of(route, **options):
            return client.post(route, **options).status_code

        for _ in range(200):
            place = rng.randrange(len(good))
            junk = rng.choice([b"", b"[" * 500, b"1e999", b'"', b"\\ud800", rng.randbytes(3)])
            body = zstandard.compress(good[:place] + junk + good[place + rng.randint(0, 4) :])
            route = rng.choice(["heartbeat", "heartbeat", "heartbeat", "listing", "blocks"])
            assert status_of(route, content=body[: rng.choice([None, None, 9])]) in (200, 400, 409)
        assert status_of("heartbeat", content=zstandard.compress(b" " * 2**27)) == 413
        assert status_of("heartbeat", content=rng.randbytes(2**17)) == 413
        assert status_of("heartbeat", headers={"treadle-protocol": "99"}) == 426
        assert status_of("heartbeat", content=encode(Heartbeat(session=session))) == 200
    assert run.uploads.empty()
