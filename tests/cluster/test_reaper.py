"""What a private cluster starts ends with its driver."""

import subprocess
import sys

import pytest
from nodes import adopting_orphans, descendants, eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="finds orphans with Linux's subreaper"),
]

DRIVER = """
import sys
from treadle.cluster.reaper import reaped_popen
with reaped_popen() as start:
    start([sys.executable, "-c", "import subprocess; subprocess.Popen(['sleep', '617'], process_group=0)"]).wait()
    print("started", flush=True)
    input()
"""


@pytest.mark.parametrize("end", [subprocess.Popen.kill, lambda driver: driver.communicate(b"\n")])
def test_an_orphan_in_a_group_of_its_own_ends_and_a_bystander_does_not(end):
    with adopting_orphans():
        bystander = subprocess.Popen(["sleep", "618"])
        with subprocess.Popen(
            [sys.executable, "-c", DRIVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as driver:
            driver.stdout.readline()
            assert descendants("sleep 617")
            end(driver)
        assert eventually(lambda: not descendants("sleep 617"), 20)
        assert bystander.poll() is None
