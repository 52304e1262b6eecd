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
import zstandard

import treadle
from treadle.errors import RunFailed, UserError
from treadle.launch.placement.remote_workers import join_command
from treadle.remote import broadcast, tokens
from treadle.remote.blocks import BLOCK_BYTES, BlockStore
from treadle.remote.broadcast import Downloader, ancestors
from treadle.remote.capacity import Demand
from treadle.remote.coordinator import Coordinator
from treadle.remote.dispatch import Dispatcher
from treadle.remote.link import Link, Unreachable, persistently
from treadle.remote.protocol import (
    GREETING,
    Farewell,
    Heartbeat,
    HeartbeatReply,
    Hello,
    Message,
    News,
    Since,
    Welcome,
    encode,
)
from treadle.remote.relay import RelayServer
from treadle.remote.settings import RemoteRunSettings
from treadle.remote.swarm import Exchange
from treadle.runtime.groups import TRAIN, Lease, Work

DATA = random.Random(0).randbytes(16 * BLOCK_BYTES - 5)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setenv("TREADLE_TOKEN", "secret")
    settings = RemoteRunSettings(listen="127.0.0.1:0", remote={"upload_mb": 0.1})
    coordinator = Coordinator(
        settings, Dispatcher(Demand(0, 2, 0), timeout=60, headroom=0), Path("revoked.txt"), 2
    )
    Path("weights").write_bytes(DATA)
    coordinator.open({}, {"weights": Path("weights")})
    with ExitStack() as coordinator.stack:
        yield coordinator
    coordinator.close(has_ended=False)


def link(run, name, token="secret"):
    return run.stack.enter_context(closing(Link(run.url, name, token)))


def receiver(run, name, relay=RelayServer):
    """A function that downloads the file, and what it says."""
    store, own, said = BlockStore(Path(name)), link(run, name), []
    server = relay and run.stack.enter_context(closing(relay(store, "127.0.0.1:0")))
    welcome = own.call("join", Hello(relay=server and server.card), Welcome)
    downloader = run.stack.enter_context(
        closing(Downloader(own, store, threading.Event(), said.append))
    )
    downloader.relay_token = welcome.relay_token
    if server:
        server.open_to(welcome.relay_token)
    return lambda: b"".join(downloader.read(welcome.setup.files["weights"])), said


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
        closing(Link(url, "a", "secret")) as own,
        pytest.raises(UserError, match="does not answer in TLS"),
    ):
        own.call("join", Hello(), Welcome)
    monkeypatch.setenv("SSL_CERT_FILE", "missing.pem")
    with pytest.raises(UserError, match="SSL_CERT_FILE"):
        Link(url, "a", "secret")


@pytest.mark.parametrize(("key", "ours"), [("version", version("treadle")), ("protocol", "1")])
def test_a_worker_of_another_version_is_told_both_and_a_peer_needs_only_the_protocol(
    run, monkeypatch, key, ours
):
    monkeypatch.setattr("treadle.remote.link.GREETING", GREETING | {f"treadle-{key}": "99"})
    with pytest.raises(
        UserError, match=f"{key} {ours}, and the caller 99. Install the same version"
    ):
        treadle.worker(run.url, cache="cache")
    assert not run.dispatcher.members
    with closing(Exchange(RemoteRunSettings(share_at="127.0.0.1:0"), pytest.fail)) as shown:
        peer = Link(shown._service.url, "peer", tokens.token_for("", "secret"))
        with (
            closing(peer),
            pytest.raises(UserError, match="protocol 1") if key == "protocol" else nullcontext(),
        ):
            assert peer.call("groups", Since(), News).groups == []


def test_relays_spare_the_origin_and_pass_blocks_on_before_they_have_all(run, monkeypatch):
    receivers = [receiver(run, f"w{n}")[0] for n in range(4)]
    put, all_have_begun = BlockStore.put, threading.Event()

    def slowly(store, digest, data):
        """Nobody gets beyond a few blocks until everybody has one."""
        put(store, digest, data)
        counts = {name: len(list(Path(name).iterdir())) for name in ("w0", "w1", "w2", "w3")}
        if min(counts.values()):
            all_have_begun.set()
        assert counts[store._folder.name] < 8 or all_have_begun.wait(20)

    monkeypatch.setattr(BlockStore, "put", slowly)
    monkeypatch.setattr(broadcast, "HOP_SECONDS", 60)
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda download: download(), receivers)) == {DATA}
    assert run.sent_bytes == len(DATA)


class Liar(RelayServer):
    async def _blocks(self, caller, wanted):
        async for block in super()._blocks(caller, wanted):
            yield block[::-1]


class Sluggard(RelayServer):
    async def _blocks(self, caller, wanted):
        async for block in super()._blocks(caller, wanted):
            for start in range(0, len(block), 100):
                yield block[start : start + 100]
                await asyncio.sleep(0.01)


class Impostor(RelayServer):
    def __init__(self, store, address):
        super().__init__(store, address)
        self.card = self.card.model_copy(update={"certificate": "no certificate"})


@pytest.mark.parametrize(
    ("relay", "finding"), [(Liar, "wrong block"), (Sluggard, "slow"), (Impostor, "out of reach")]
)
def test_a_bad_relay_is_gone_around(run, monkeypatch, relay, finding):
    monkeypatch.setattr(broadcast, "HOP_SECONDS", 0.5)
    assert receiver(run, "bad", relay)[0]() == DATA
    download, said = receiver(run, "good")
    assert download() == DATA and finding in said[0]


def test_a_download_resumes_in_another_process_and_mends_what_is_damaged(run, monkeypatch):
    put, calls = BlockStore.put, itertools.count()

    def until_cut(*arguments):
        if next(calls) >= 10:
            raise Unreachable
        put(*arguments)

    with monkeypatch.context() as patch, pytest.raises(Unreachable):
        patch.setattr(BlockStore, "put", until_cut)
        receiver(run, "w", None)[0]()
    next(Path("w").iterdir()).write_bytes(b"torn")
    asked, blocks = [], Coordinator._blocks
    route = run._service._routes["blocks"]
    run._service._routes["blocks"] = route._replace(
        answer=lambda c, w: asked.extend(w.digests) or blocks(run, c, w)
    )
    assert receiver(run, "w", None)[0]() == DATA and len(asked) == 16 - 10 + 1


def test_patience_is_counted_from_the_last_progress(monkeypatch):
    """Each attempt takes a minute and fails. The first five get some blocks."""
    attempts, never = [], SimpleNamespace(wait=lambda _: False)
    monkeypatch.setattr(
        "treadle.remote.link.time", SimpleNamespace(monotonic=lambda: 60 * len(attempts))
    )

    def attempt():
        attempts.append(None)
        raise Unreachable

    with pytest.raises(RunFailed, match="for 150 s"):
        persistently(attempt, 150, never, print, lambda: min(5, len(attempts)))
    assert len(attempts) == 5 + 3


def test_workers_that_have_left_do_not_slow_the_others_down(run):
    def pause_of(name):
        session = (own := link(run, name)).call("join", Hello(), Welcome).session
        pause = own.call("turn", Heartbeat(session=session), HeartbeatReply).pause
        own.call("leave", Farewell(session=session), Message)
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
    own = tokens.token_for("ann", "secret")
    assert link(run, "ann", own).call("join", Hello(), Welcome).session
    for name, token in (("ann", "wrong"), ("bob", own), ("ann", own[:-1]), ("../ann", "secret")):
        with pytest.raises(UserError, match="token in TREADLE_TOKEN is wrong"):
            link(run, name, token).call("join", Hello(), Welcome)
    tokens.revoke("ann", Path("revoked.txt"))
    with pytest.raises(UserError, match="ann is barred"):
        link(run, "ann", own).call("join", Hello(), Welcome)

    now = [0.0]
    auth = tokens.TokenAuth("secret", clock=lambda: now[0])
    with pytest.raises(tokens.Refusal, match="times a second"):
        for _ in range(tokens.BURST + 1):
            auth.admit("bob", "secret")
    auth.admit("cat", "secret")
    now[0] = 1.0
    auth.admit("bob", "secret")


def test_a_result_counts_once_and_only_from_its_holder_and_a_lost_answer_is_repeated(run):
    ann, bob = link(run, "ann"), link(run, "bob")
    sessions = {own: own.call("join", Hello(), Welcome).session for own in (ann, bob)}
    run._versions[7] = 0
    run.dispatcher.add(Lease(1, Work(TRAIN, 5, 0), 0, 1e9))

    def turn(own, **more):
        return own.call("turn", Heartbeat(session=sessions[own], held=7, **more), HeartbeatReply)

    (ticket,) = turn(ann).tickets
    assert turn(ann).tickets == [ticket] and not turn(ann, tickets=[ticket.id]).tickets
    for own, payload in ((bob, "stolen"), (ann, "real"), (ann, "replayed")):
        assert not turn(own, results={ticket.id: payload}).keep
    assert run.arrivals.get_nowait().payload == "real" and run.arrivals.empty()
    link(run, "ann").call("join", Hello(), Welcome)
    with pytest.raises(UserError, match="another process has joined as ann"):
        turn(ann)


def test_malformed_and_oversized_requests_are_refused(run):
    rng, headers = (
        random.Random(0),
        {"authorization": "Bearer secret", "treadle-name": "w", **GREETING},
    )
    with httpx.Client(base_url=run.url, headers=headers) as client:
        session = link(run, "w").call("join", Hello(), Welcome).session
        good = (
            Heartbeat(session=session, held=3, tickets=[1], results={1: [{"a": 1.5}]})
            .model_dump_json()
            .encode()
        )
        for _ in range(200):
            place = rng.randrange(len(good))
            junk = rng.choice([b"", b"[" * 500, b"1e999", b'"', b"\\ud800", rng.randbytes(3)])
            body = zstandard.compress(good[:place] + junk + good[place + rng.randint(0, 4) :])
            route = rng.choice(["turn", "turn", "turn", "listing", "blocks"])
            assert client.post(route, content=body[: rng.choice([None, None, 9])]).status_code in (
                200,
                400,
                409,
            )
        assert client.post("turn", content=zstandard.compress(b" " * 2**27)).status_code == 413
        assert client.post("turn", content=rng.randbytes(2**17)).status_code == 413
        assert client.post("turn", headers={"treadle-protocol": "2"}).status_code == 426
        assert (
            client.post("turn", content=encode(Heartbeat(session=session))).status_code == 200
            and run.arrivals.empty()
        )
