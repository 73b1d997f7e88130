"""What the tests that drive whole programs share. CTest sets their environment."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

SOURCE_DIR = Path(__file__).resolve().parents[2]
BUILD_DIR = Path(os.environ.get("STRIDEMESH_BUILD_DIR", SOURCE_DIR / "build"))
COMMAND = Path(os.environ.get("STRIDEMESH_COMMAND", BUILD_DIR / "bin/stridemesh"))

Finished = subprocess.CompletedProcess[str]


class ProgramTest(unittest.TestCase):
    """Gives each test a folder of its own, in which its programs run."""

    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory(prefix="stridemesh-tests-")
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def call(self, *words: object, **environment: str) -> Finished:
        """Runs a program. A hang is an error, long before the library's own timeout."""
        return subprocess.run(
            [str(word) for word in words],
            cwd=self.folder,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
            check=False,
        )

    def succeed(self, *words: object) -> str:
        """Runs a program that must exit with 0, and returns its output."""
        finished = self.call(*words)
        self.assertEqual(finished.returncode, 0, f"{words}\n{finished.stdout}{finished.stderr}")
        return finished.stdout
