"""What tests/gpu.sh does when a check goes wrong. The test gpu.emulated runs its checks."""

import os
import signal
import subprocess
import unittest

from harness import BUILD_DIR, SOURCE_DIR, Finished, ProgramTest

SCRIPT = (SOURCE_DIR / "tests/gpu.sh", "--emulated", "--no-build", "--logs", "logs")


class GpuScriptTest(ProgramTest):
    def run_script(self, *words: str, **environment: str) -> Finished:
        return self.call(*SCRIPT, *words, STRIDEMESH_BUILD_DIR=str(BUILD_DIR), **environment)

    def results(self) -> list[str]:
        return (self.folder / "logs/results.txt").read_text().splitlines()

    def python_that(self, does: str) -> str:
        program = self.folder / "python"
        program.write_text(f"#!/bin/sh\n{does}\n")
        program.chmod(0o755)
        return str(program)

    def test_goes_on_after_a_fault_and_names_it(self) -> None:
        for does, fault in [
            ("exit 3", "it ended with status 3"),
            ("echo 1 passed, 1 skipped: no GPU", "it found no GPU"),
            ("echo 0 passed", "its output lacks"),
        ]:
            with self.subTest(does):
                finished = self.run_script("python", "python", PYTHON=self.python_that(does))
                self.assertEqual(finished.returncode, 1)
                self.assertEqual(len(self.results()), 2)
                self.assertIn(f"FAILED python: {fault}", self.results()[1])

    def test_a_hang_ends_at_the_deadline(self) -> None:
        hangs = self.python_that("exec sleep 600")
        finished = self.run_script("python", "job", PYTHON=hangs, STRIDEMESH_GPU_SECONDS="2")
        self.assertEqual(finished.returncode, 1)
        self.assertRegex(self.results()[0], "FAILED python: (it took more than|no time was left)")
        self.assertIn("FAILED run-nccl-4: no time was left", self.results())

    def test_a_run_that_is_stopped_leaves_its_logs(self) -> None:
        os.mkfifo(self.folder / "started")
        hangs = self.python_that("echo so far; echo >started; exec sleep 600")
        environment = os.environ | {"PYTHON": hangs}
        with subprocess.Popen([*SCRIPT, "python"], cwd=self.folder, env=environment) as script:
            (self.folder / "started").read_text()
            script.send_signal(signal.SIGTERM)
        self.assertEqual(script.returncode, 1)
        self.assertEqual(self.results(), ["FAILED python: it was stopped"])
        self.assertEqual((self.folder / "logs/python.log").read_text(), "so far\n")

    def test_refuses_bad_input(self) -> None:
        for words in (["job", "tset"], ["bench"], ["--input"]):
            self.assertEqual(self.run_script(*words).returncode, 2, words)
        self.assertEqual(self.run_script(STRIDEMESH_GPU_SECONDS="1m").returncode, 2)
        self.assertFalse((self.folder / "logs").exists())


if __name__ == "__main__":
    unittest.main()
