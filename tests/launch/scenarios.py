"""Runs the jobs of mpi_scenarios.cpp."""

import time
from pathlib import Path

from harness import BUILD_DIR, COMMAND, Finished, ProgramTest

SCENARIOS = BUILD_DIR / "tests/launch/mpi_scenarios"


def is_running(process: str) -> bool:
    try:
        return "zombie" not in Path(f"/proc/{process}/status").read_text()
    except OSError:
        return False


class ScenarioTest(ProgramTest):
    def collect(self, finished: Finished) -> Finished:
        """Checks that no process is left, and adds what each printed, in sorted order."""
        files = list(self.folder.glob("*.out"))
        self.assertTrue(files, finished.stderr)
        deadline = time.monotonic() + 60
        while any(is_running(file.stem) for file in files):
            self.assertLess(time.monotonic(), deadline, "a rank outlives its job")
            time.sleep(0.01)
        finished.stdout += "".join(sorted(file.read_text() for file in files))
        for file in files:
            file.unlink()
        return finished

    def run_job(self, scenario: str, ranks: int, **environment: str) -> Finished:
        environment["OMPI_MCA_odls_base_sigkill_timeout"] = "0"  # Spares a second or two.
        launch = [COMMAND, "launch", "-n", ranks]
        return self.collect(self.call(*launch, SCENARIOS, scenario, **environment))

    def passes(self, scenario: str, ranks: int, **environment: str) -> str:
        finished = self.run_job(scenario, ranks, **environment)
        self.assertEqual(finished.returncode, 0, finished.stdout + finished.stderr)
        return finished.stdout

    def fails(self, scenario: str, cause: str, ranks: int = 2, **environment: str) -> Finished:
        finished = self.run_job(scenario, ranks, **environment)
        self.assertNotEqual(finished.returncode, 0)
        self.assertIn(cause, finished.stdout + finished.stderr)
        return finished
