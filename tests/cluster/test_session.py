"""A private cluster keeps to this machine, which takes some of Ray's private modules."""

import subprocess
import sys

import pytest
from nodes import adopting_orphans, assert_only_on_loopback, descendants, eventually

import treadle
from treadle.cluster import ray_internals

# It imports Ray first, as a user's program may, so environment variables come too late for it.
DRIVER = """
import ray
from treadle.cluster.session import connected
from treadle.cluster.settings import ScaleSettings

@ray.remote
class Greeter:
    def greet(self):
        return "started"

with connected(ScaleSettings(workers=1), cpus=1):
    greeter = Greeter.remote()
    print(ray.get(greeter.greet.remote()), flush=True)
    input()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="finds orphans with Linux's subreaper")
def test_a_private_cluster_listens_on_loopback_only_and_leaves_nothing():
    command = [sys.executable, "-c", DRIVER]
    with adopting_orphans():
        before = set(descendants())
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
            assert b"started\n" in iter(driver.stdout.readline, b"")
            assert descendants("gcs_server")
            assert descendants("ray::Greeter")
            assert_only_on_loopback(set(descendants()) - before)
            # That is the server which would ask the clouds' metadata services.
            assert not descendants("dashboard/dashboard.py")
            driver.communicate(b"\n")
        assert driver.returncode == 0
        assert eventually(lambda: set(descendants()) <= before, 60)


@pytest.mark.parametrize(("owner", "attribute"), [("ray", "gone"), ("ray.gone", "init")])
def test_a_ray_that_has_changed_is_refused_with_the_version_to_install(owner, attribute):
    with (
        pytest.raises(treadle.UserError, match=f"has no {attribute}.*pip install 'ray>="),
        ray_internals.replacing(owner, attribute, None),
    ):
        pass
