"""Hosts in network namespaces of their own, with limited, delayed and lossy links. Nothing touches the real network.

It needs root, iproute2, vde-switch and vde-wirefilter.
"""

import os
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path


class Network:
    def __init__(self, stack, round_trip_ms, loss_percent):
        self._stack, self._prefix, self._count = stack, f"treadle{os.getpid()}", 0
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._fault = [
            "-d",
            str(round_trip_ms / 4),
            "-l",
            str(loss_percent),
        ]  # on each link, each way
        self._switch = self._namespace("switch")
        self._ip(self._switch, "link add net up type bridge")

    def _namespace(self, name):
        subprocess.run(["ip", "netns", "add", name := f"{self._prefix}-{name}"], check=True)
        self._stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        return name

    def _ip(self, namespace, *commands):
        subprocess.run(
            ["ip", "-n", namespace, "-batch", "-"], input="\n".join(commands), text=True, check=True
        )

    def start(self, namespace, *command, **options):
        process = subprocess.Popen(
            ["ip", "netns", "exec", namespace, *map(str, command)], **options
        )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def host(self, mbit):
        """Its namespace and its address. The limit holds each way."""
        self._count = n = self._count + 1
        host, switch, address = self._namespace(n), self._switch, f"10.77.0.{n}"
        self._ip(
            switch,
            f"link add link{n} type veth peer name eth0 netns {host}",
            f"link add near{n} up type bridge",
            f"link set link{n} master near{n} up",
            *(f"tuntap add {side}{n} mode tap" for side in "ab"),
            f"link set a{n} master near{n} up",
            f"link set b{n} master net up",
        )
        self._ip(host, "link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up")
        for namespace, device in ((host, "eth0"), (switch, f"link{n}")):
            limit = f"qdisc add dev {device} root tbf rate {mbit}mbit burst 32kb latency 200ms"
            subprocess.run(["tc", "-n", namespace, *limit.split()], check=True)
        quiet = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
        }
        hub = self._folder / str(n)
        self.start(switch, "vde_switch", "--hub", "--tap", f"a{n}", "--sock", hub, **quiet)
        for _ in range(100):
            time.sleep(0 if (hub / "ctl").exists() else 0.05)
        self.start(switch, "wirefilter", "-v", f"{hub}:tap://b{n}", *self._fault, **quiet)
        return host, address


@contextmanager
def network(round_trip_ms=100, loss_percent=0.1):
    with ExitStack() as stack:
        yield Network(stack, round_trip_ms, loss_percent)
