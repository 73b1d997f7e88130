"""A save that is killed or fails at any system call leaves one complete checkpoint."""

import itertools
import json
import re
import shutil
import signal
import unittest
from collections.abc import Callable
from pathlib import Path

import numpy as np
from checkpoints import INDEX, FileToolTest, load_file, read_tensors, save_file

from harness import Finished

# Options that split the checkpoints below, which have three tensors of 48 bytes.
FORMS = {
    "file": [],
    "folder of 1": ["--max-file-bytes", 1000],
    "folder of 2": ["--max-file-bytes", 100],
    "folder of 3": ["--max-file-bytes", 50],
}
REPLACEMENTS = [
    ("file", "file"),
    ("folder of 2", "folder of 2"),
    ("folder of 3", "folder of 2"),
    ("folder of 2", "folder of 1"),
    ("folder of 1", "folder of 2"),
    ("nothing", "folder of 2"),
    ("sidecar", "folder of 1"),
]
REPORT = "pwrite 1 0"  # A rank's last, with the checksums that an .npy file lacks.
DISK_FULL = "No space left on device"


class Replacing(FileToolTest):
    """Saves "new" over a checkpoint that holds "old", with equal names and shapes."""

    mode: tuple[str, ...] = ()
    replacements = REPLACEMENTS

    def setUp(self) -> None:
        super().setUp()
        for start, name in enumerate(["old", "new"]):
            values = np.arange(start, start + 36, dtype=np.float32).reshape(3, 2, 6)
            save_file(dict(zip("abc", values, strict=True)), self.folder / name)
        self.work = self.folder / "work"

    def begin(self, before: str, after: str) -> None:
        self.pristine, self.form = self.folder / f"{before} to {after}", FORMS[after]
        self.pristine.mkdir()
        path = self.pristine / "model"
        if before == "sidecar":
            self.write_with_sidecar(path)
        elif before != "nothing":
            first = self.tool("--copy", "old", path, "--threads", 1, *FORMS[before])
            self.assertEqual(first.returncode, 0)
        self.was_there = path.exists()
        self.reset()

    def write_with_sidecar(self, path: Path) -> None:
        """A folder whose index lists model.safetensors, and a file with a name of its own."""
        files = {"a": "model.safetensors", "b": "mtp.safetensors", "c": "mtp.safetensors"}
        tensors = load_file(self.folder / "old")
        path.mkdir()
        for file in set(files.values()):
            save_file({name: tensors[name] for name in files if files[name] == file}, path / file)
        (path / INDEX).write_text(
            json.dumps({"metadata": {"total_size": 144}, "weight_map": files})
        )

    def for_each_replacement(self, check: Callable[[], None]) -> None:
        for before, after in self.replacements:
            with self.subTest(before=before, after=after):
                self.begin(before, after)
                check()

    def reset(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
        shutil.copytree(self.pristine, self.work)

    def save(self, *options: object, mpi_ranks: int = 0) -> Finished:
        arguments = ["--copy", "new", "work/model", "--dim", -1, *self.form, *self.mode, *options]
        return self.tool(*arguments, "--threads", 0 if mpi_ranks else 2, mpi_ranks=mpi_ranks)

    def holds(self) -> str:
        if not self.was_there and not (self.work / "model").exists():
            return "old"
        found = read_tensors(self.work / "model")
        return next((n for n in ["old", "new"] if read_tensors(self.folder / n) == found), "a mix")

    def files(self) -> set[str]:
        return {path.name for path in self.work.rglob("*")}

    def changing_calls(self) -> list[str]:
        trace = self.save("--trace").stdout
        return re.findall(
            r"^(pwrite|fallocate|fsync|rename_draft|rename|link|unlink) ", trace, re.MULTILINE
        )

    def test_killed_at_each_call(self) -> None:
        def check() -> None:
            calls, clean = self.changing_calls(), self.files()
            outcomes = []
            for call in range(1, len(calls) + 1):
                self.reset()
                self.assertEqual(self.save("--kill-at", call).returncode, -signal.SIGKILL)
                outcomes.append(self.holds())
                self.assertEqual(self.save().returncode, 0)
                self.assertEqual((self.holds(), self.files()), ("new", clean), "it tidies up")
            self.assertEqual([name for name, _ in itertools.groupby(outcomes)], ["old", "new"])

        self.for_each_replacement(check)

    def test_disk_full_at_each_call(self) -> None:
        def check() -> None:
            untouched, calls = self.files(), self.changing_calls()
            for call in range(1, len(calls) + 1):
                self.reset()
                result = self.save("--fail-at", call)
                if result.returncode == 0:
                    self.assertEqual(self.holds(), "new")
                else:
                    self.assertIn(self.holds(), ["old", "new"])
                    self.assertEqual(result.stdout.count(DISK_FULL), 2, result.stdout)
                # A new folder that cannot be renamed is filled file by file instead.
                if "rename" not in calls[: call - 1 if self.was_there else call]:
                    self.assertEqual((self.holds(), self.files()), ("old", untouched))

        self.for_each_replacement(check)

    def test_data_is_synced_before_it_is_named(self) -> None:
        def check() -> None:
            calls = " ".join(self.changing_calls())
            self.assertNotRegex(calls, r"pwrite( (?!fsync)\w+)* rename\b")
            self.assertRegex(calls, r"rename( \w+)* fsync( (?!rename)\w+)*$")

        self.for_each_replacement(check)

    def test_one_process_of_a_job_dies_or_fails(self) -> None:
        self.begin("folder of 2", "folder of 2")
        for victim, call in [(0, 8), (2, 2)]:
            for fault, reports in [("--kill-at", 0), ("--fail-at", 3)]:
                result = self.save("--victim", victim, fault, call, mpi_ranks=3)
                self.assertNotEqual(result.returncode, 0)
                self.assertNotIn("saved", result.stdout)
                self.assertEqual(result.stdout.count(DISK_FULL), reports)
                self.assertEqual(self.holds(), "old")

    def test_file_system_without_links_or_locks(self) -> None:
        self.begin("folder of 2", "folder of 2")
        for _ in range(2):
            self.assertEqual(self.save("--basic-file-system").returncode, 0)
            self.assertEqual(self.holds(), "new")
            self.assertEqual(len(self.files() - {"model", INDEX}), 2)


class ReplacingInTheBackground(Replacing):
    mode = ("--async",)
    replacements = REPLACEMENTS[:2] + REPLACEMENTS[5:6]


class SystemCalls(FileToolTest):
    def test_they_are_large_and_each_rank_writes_its_share(self) -> None:
        array = np.arange(1 << 22, dtype=np.int32).reshape(-1, 64)
        np.save(self.folder / "x.npy", array)
        for options in [["--dim", 1], ["--dim", 1, "--basic-file-system"], []]:
            arguments = ["--copy", "x.npy", "y.npy", "--trace", "--victim", 3, *options]
            result = self.tool(*arguments, mpi_ranks=4)
            self.assertEqual(result.returncode, 0)
            np.testing.assert_array_equal(np.load(self.folder / "y.npy"), array)
            self.assertLess(len(result.stdout.splitlines()), 30, "for 65,536 rows")
            written = sum(map(int, re.findall(r"^pwrite (\d+)", result.stdout, re.MULTILINE)))
            self.assertEqual(written, array.nbytes // 4 + 1, "with the byte of its report")

    def calls_of_rank(self, rank: int, *options: object) -> list[str]:
        """Its writes and locks, when two ranks save rows that lie in the page of the header."""
        array = np.arange(8, dtype=np.int32).reshape(2, 4)
        np.save(self.folder / "x.npy", array)
        arguments = ["--copy", "x.npy", "y.npy", "--dim", 0, "--trace", "--victim", rank]
        result = self.tool(*arguments, *options, mpi_ranks=2)
        self.assertEqual(result.returncode, 0)
        np.testing.assert_array_equal(np.load(self.folder / "y.npy"), array)
        return re.findall(r"^(?:lock|unlock|pwrite|fallocate|fsync|rename) .*", result.stdout, re.M)

    def test_each_write_beside_other_hosts_is_locked(self) -> None:
        """Or NFS would widen it to the page. nfs.sh checks that on a real client."""
        header, first, second = (
            [f"lock {run}", f"pwrite {run}", f"unlock {run}", "fsync 0 0"]
            for run in ("128 0", "16 128", "16 144")
        )
        claim = ["lock 0 0", "fallocate 0 0"]
        commit = ["rename 0 0", "fsync 0 0"]
        self.assertEqual(self.calls_of_rank(0), claim + first + header + commit)
        self.assertEqual(self.calls_of_rank(1), [*second, REPORT])

    def test_without_locks_it_is_synchronous(self) -> None:
        calls = self.calls_of_rank(1, "--basic-file-system")
        self.assertEqual(calls, ["pwrite 16 144 O_DSYNC", "fsync 0 0", REPORT])


if __name__ == "__main__":
    unittest.main()
