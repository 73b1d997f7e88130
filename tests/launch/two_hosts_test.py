"""A job on two hosts that talk over TCP: network namespaces, joined by a virtual cable.

The namespaces have no names, so they and the cable vanish with the processes that hold them.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
import unittest
from collections.abc import Callable
from pathlib import Path

from harness import COMMAND, ProgramTest

MPIRUN = os.environ.get("STRIDEMESH_MPIRUN", "mpirun")
IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or "ip"
UNSHARE = ["unshare", "--net", "--uts"]
NETWORK = "192.0.2"


class Host:
    """A network stack and a host name of its own."""

    def __init__(self, test: ProgramTest, name: str) -> None:
        self.network = ""
        # It ends when its input is closed, even if the test is killed.
        hold = ["sh", "-c", f"hostname {name} && echo && exec cat"]
        self.holder = subprocess.Popen(
            [*UNSHARE, *hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        test.addCleanup(self.close)
        if not self.holder.stdout or not self.holder.stdout.readline():
            test.skipTest("network namespaces are not permitted")
        network = os.readlink(f"/proc/{self.holder.pid}/ns/net")
        test.assertNotEqual(network, os.readlink("/proc/self/ns/net"))
        self.network = network
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--uts"]

    def processes(self) -> dict[int, str]:
        """The programs that run on it, by process id."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(folder / "ns/net") == self.network:
                    found[int(folder.name)] = (folder / "comm").read_text().strip()
        return found

    def close(self) -> None:
        for process in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        self.holder.communicate()


class TwoHostsTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.first = Host(self, "host1")
        self.second = Host(self, "host2")
        cable = f"link add cable type veth peer name cable netns {self.second.holder.pid}"
        if self.call(*self.first.enter, IP, *cable.split()).returncode != 0:
            self.skipTest("network namespaces are not permitted a virtual cable")
        for number, host in enumerate([self.first, self.second], start=1):
            self.succeed(*host.enter, IP, "addr", "add", f"{NETWORK}.{number}/24", "dev", "cable")
            for device in ["lo", "cable"]:
                self.succeed(*host.enter, IP, "link", "set", device, "up")

        # It stands in for ssh.
        agent = self.folder / "agent"
        agent.write_text(f'#!/bin/sh\nshift\nexec {" ".join(self.second.enter)} sh -c "$*"\n')
        agent.chmod(0o755)
        self.mpirun = [
            *self.first.enter,
            MPIRUN,
            *f"--allow-run-as-root --bind-to none --host {NETWORK}.1:2,{NETWORK}.2:2 -n 4".split(),
            *f"--mca plm rsh --mca plm_rsh_agent {agent} --mca pml ob1".split(),
            *["--mca", "btl", "tcp,vader,self", "--mca", "mpi_yield_when_idle", "1"],
            *["-x", "OMP_NUM_THREADS=1"],
        ]

    def bytes_through_cable(self) -> int:
        report = self.succeed(*self.second.enter, IP, "-json", "-stats", "link", "show", "cable")
        return int(json.loads(report)[0]["stats64"]["rx"]["bytes"])

    def test_verify_passes_over_tcp(self) -> None:
        verify = [COMMAND, "verify", "--device", "cpu", "--cases", 30, "--json"]
        report = json.loads(self.succeed(*self.mpirun, *verify))
        self.assertEqual((report["verified"], report["world_size"], report["hosts"]), (True, 4, 2))
        self.assertGreater(self.bytes_through_cable(), report["elements"])

    def test_a_cut_link_gives_the_timeout_error(self) -> None:
        settings = ["-x", "STRIDEMESH_TIMEOUT=5", "-x", "STRIDEMESH_PROGRESS=1"]
        verify = [str(COMMAND), "verify", "--device", "cpu", "--cases", "1000000000"]
        log = self.folder / "log"
        with log.open("w") as output:
            job = subprocess.Popen(
                [*self.mpirun, *settings, *verify],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.addCleanup(job.wait)
        self.addCleanup(job.kill)

        def wait_until(condition: Callable[[], bool]) -> None:
            deadline = time.monotonic() + 120
            while not condition():
                self.assertLess(time.monotonic(), deadline, log.read_text()[-3000:])
                time.sleep(0.1)

        wait_until(lambda: "verifying" in log.read_text())
        self.succeed(*self.second.enter, IP, "link", "set", "cable", "down")
        wait_until(lambda: "repeat with: stridemesh verify" in log.read_text())
        self.assertRegex(log.read_text(), r"\[\w+\] .*timed out after 5 s")
        for host in [self.first, self.second]:
            wait_until(lambda host=host: COMMAND.name not in host.processes().values())
        # mpirun itself waits for word from the other host.
        self.succeed(*self.second.enter, IP, "link", "set", "cable", "up")
        wait_until(lambda: job.poll() is not None)
        self.assertNotEqual(job.returncode, 0)


if __name__ == "__main__":
    unittest.main(verbosity=2)
