import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from treadle.runtime.transfer import deltas, publisher
from treadle.runtime.transfer.cache import BlobCache
from treadle.runtime.transfer.manifest import VersionUnavailable, bits_of, blobs_of, digest_of
from treadle.runtime.transfer.publisher import WeightPublisher
from treadle.runtime.transfer.receiver import WeightReceiver

both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(publisher, "CHUNK_BYTES", 6000)
    torch.manual_seed(0)


def tensors():
    return {"wide": torch.randn(90, 70), "one": torch.randn(1), "thin": torch.randn(33)}


def nudge(weights, share):
    for tensor in weights.values():
        tensor += (torch.rand_like(tensor) < share) * 0.02 * torch.randn_like(tensor)


def assert_exact(version, weights, dtype):
    assert version.tensors.keys() == weights.keys()
    for name, tensor in weights.items():
        assert torch.equal(
            version.tensors[name].view(torch.uint8), tensor.to(dtype).view(torch.uint8)
        )


class Wire:
    def __init__(self, source):
        self.source, self.sizes = source, []

    def __call__(self, origin, digest):
        blob = bytes(self.source.read(digest))
        self.sizes.append(len(blob))
        return blob


@pytest.mark.parametrize("kind", [np.int16, np.int32])
@pytest.mark.parametrize("seed", range(5))
def test_a_delta_restores_any_bit_pattern(kind, seed):
    rng, limits = np.random.default_rng(seed), np.iinfo(kind)
    old = rng.integers(limits.min, limits.max, 100_000, kind)
    new, places = old.copy(), [0, len(old) - 1, *rng.integers(0, len(old), 10**seed)]
    new[places] = rng.choice([limits.min, limits.max, 0, -1, 12345], len(places))
    deltas.apply(deltas.encode(old, new), old)
    assert np.array_equal(old, new)


@both_dtypes
def test_nans_infinities_and_signed_zeros_arrive_as_they_are(dtype):
    source, receiver, weights = WeightPublisher(dtype, 1), WeightReceiver(), tensors()
    for step, value in enumerate([0.0, -0.0, torch.nan, torch.inf, 1e-40]):
        weights["thin"][3] = value
        manifest = source.publish(step, weights)
        assert np.array_equal(
            bits_of(receiver.receive([manifest], Wire(source))[0].tensors["thin"]),
            bits_of(weights["thin"].to(dtype)),
        )


@both_dtypes
@pytest.mark.parametrize("seed", range(4))
def test_workers_that_skip_versions_or_join_late_get_each_one_exactly(dtype, seed):
    rng = random.Random(seed)
    source = WeightPublisher(dtype, 1)
    weights = tensors()
    receivers = [WeightReceiver() for _ in "abc"]
    ever_published = set()
    for step in range(90):
        nudge(weights, rng.choices([0, 0.003, 0.1, 1], [3, 40, 3, seed])[0])
        manifest = source.publish(step, weights)
        for receiver, chance in zip(
            [*receivers, WeightReceiver()], [1, 0.4, 0.02, 0.2], strict=True
        ):
            if rng.random() < chance:
                assert_exact(receiver.receive([manifest], Wire(source))[0], weights, dtype)
        ever_published.update(blobs_of([manifest]))
        kept = [blob for blob in map(source.read, ever_published) if blob is not None]
        assert sum(len(bytes(blob)) for blob in kept) <= 2 * 6334 * dtype.itemsize


def test_the_reported_size_is_what_travels_and_old_versions_stay_as_they_were():
    source, receiver, weights = WeightPublisher(torch.bfloat16, 2), WeightReceiver(), tensors()
    first = source.publish(0, weights)
    receiver.receive([first], Wire(source))
    before = {name: tensor.clone() for name, tensor in weights.items()}
    nudge(weights, 0.01)
    second, wire = source.publish(1, weights), Wire(source)
    old, new = receiver.receive([first, second], wire)
    assert 0 < sum(wire.sizes) == second.update_bytes < first.update_bytes / 20
    assert_exact(old, before, torch.bfloat16)
    assert_exact(new, weights, torch.bfloat16)


def test_a_receiver_says_which_blobs_it_will_fetch_and_needs_none_that_it_started_with():
    source = WeightPublisher(torch.float32, 2)
    weights = tensors()
    start = {name: tensor.clone() for name, tensor in weights.items()}
    manifests = [source.publish(0, weights)]
    assert WeightReceiver(start).needed(manifests) == []

    nudge(weights, 0.01)
    manifests.append(source.publish(1, weights))
    for receiver in (WeightReceiver(), WeightReceiver(start)):
        fetched = []

        def fetch(origin, digest, fetched=fetched):
            fetched.append(digest)
            return bytes(source.read(digest))

        needed = receiver.needed(manifests)
        assert_exact(receiver.receive(manifests, fetch)[1], weights, torch.float32)
        assert fetched == needed


def test_a_version_number_that_is_used_again_after_a_restart_is_not_mistaken_for_the_old_one():
    receiver = WeightReceiver()
    for weights, source in ((tensors(), WeightPublisher(torch.float32, 1)) for _ in range(2)):
        assert_exact(
            receiver.receive([source.publish(7, weights)], Wire(source))[0], weights, torch.float32
        )


def test_a_transfer_that_breaks_anywhere_gives_no_version_and_can_be_repeated():
    source, weights = WeightPublisher(torch.float32, 2), tensors()
    first = source.publish(0, weights)
    nudge(weights, 0.01)
    second = source.publish(1, weights)
    for breaks_at in range(len(second.chunks) - 1):
        receiver, wire = WeightReceiver(), Wire(source)

        def breaking(origin, digest, wire=wire, breaks_at=breaks_at):
            if len(wire.sizes) == breaks_at:
                raise VersionUnavailable
            return wire(origin, digest)

        receiver.receive([first], Wire(source))
        with pytest.raises(VersionUnavailable):
            receiver.receive([second], breaking)
        assert_exact(receiver.receive([second], Wire(source))[0], weights, torch.float32)


def test_weights_that_were_damaged_in_memory_are_fetched_whole():
    source, receiver, weights = WeightPublisher(torch.float32, 1), WeightReceiver(), tensors()
    receiver.receive([source.publish(0, weights)], Wire(source))[0].tensors["wide"][5, 5] = 9
    nudge(weights, 0.01)
    assert_exact(
        receiver.receive([source.publish(1, weights)], Wire(source))[0], weights, torch.float32
    )


def test_a_node_downloads_a_blob_once_and_again_only_if_its_copy_is_damaged(tmp_path):
    downloads, digest = [], digest_of(b"weights")

    def fetch(_=None):
        return BlobCache(tmp_path, lambda *_: downloads.append(1) or b"weights", timeout=30).fetch(
            0, digest
        )

    with ThreadPoolExecutor(6) as workers:
        assert set(workers.map(fetch, range(6))) == {b"weights"}
    assert len(downloads) == 1
    (tmp_path / f"{digest}.blob").write_bytes(b"weighs")
    assert (fetch(), fetch(), len(downloads)) == (b"weights", b"weights", 2)


def test_a_blob_that_arrives_damaged_is_asked_for_again_and_never_served(tmp_path):
    arrivals = iter([b"wrong", b"right", b"wrong", b"wrong", b"wrong"])
    cache = BlobCache(tmp_path, lambda *_: next(arrivals), timeout=30)
    assert cache.fetch(0, digest_of(b"right")) == b"right"
    with pytest.raises(VersionUnavailable, match="rank 1 failed its checksum"):
        cache.fetch(1, digest_of(b"other"))
