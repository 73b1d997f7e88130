"""`stridemesh verify` as a user calls it."""

import json
import os
import tempfile
import unittest
from typing import Any

from harness import COMMAND, ProgramTest

MOVES = ["slice", "view_dtype", "reshard", "copy_many_", "to", "cat", "index_put_"]
ARITHMETIC = ["randn", "add", "exp", "sum", "argmax", "matmul", "softmax", "cross_entropy"]
GRADIENTS = ["unfold_grad", "embedding_grad", "matmul_grad", "layer_norm_grad"]
FILES = ["save", "save_npy", "load", "load_npy_into"]
FAMILIES = [*MOVES, *FILES, *ARITHMETIC, *GRADIENTS]


class VerifyTest(ProgramTest):
    def report(self, *options: object) -> dict[str, Any]:
        return json.loads(self.succeed(COMMAND, "verify", "--device", "cpu", "--json", *options))

    def test_it_starts_its_ranks_and_shows_progress(self) -> None:
        finished = self.call(COMMAND, "verify", "-n", 3, "--cases", 20, STRIDEMESH_PROGRESS="1")
        self.assertEqual(finished.returncode, 0, finished.stdout + finished.stderr)
        self.assertRegex(finished.stdout, r"(?s)^job +3 ranks on .* 20 cases .*\nverified\n$")
        self.assertIn("verifying 1 of 20 cases (5%)", finished.stderr)

    def test_it_covers_every_family_of_ops(self) -> None:
        report = self.report("--cases", 400)
        self.assertEqual(
            (report["verified"], report["cases"], report["failure"]), (True, 400, None)
        )
        self.assertEqual([op for op in FAMILIES if op not in report["ops"]], [])
        self.assertTrue(0 < report["refusals"] < report["tensors"] / 100)

    def test_it_runs_on_threads_and_leaves_no_file(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            options = ["--threads", "-n", 4, "--cases", 60, "--json"]
            report = json.loads(self.call(COMMAND, "verify", *options, TMPDIR=folder).stdout)
            self.assertEqual(os.listdir(folder), [])
        self.assertEqual((report["verified"], report["comm"]), (True, "threads"))
        self.assertIn("save", report["ops"])

    def test_a_case_depends_on_its_seed_alone(self) -> None:
        whole = self.report("--seed", 7, "--cases", 40)
        parts = [self.report("--seed", seed, "--cases", 20) for seed in (7, 27)]
        self.assertEqual(whole["elements"], sum(part["elements"] for part in parts))
        self.assertNotEqual(parts[0]["ops"], parts[1]["ops"])

    def test_bad_usage_gets_one_message_and_exit_code_2(self) -> None:
        for options in [
            ["--cases", 0],
            ["--seed", -1],
            ["--seed", 2**70],
            ["-n", 2, "--device", "cpu", "--comm", "nccl"],
            ["--threads", "--comm", "mpi"],
        ]:
            finished = self.call(COMMAND, "verify", *options)
            self.assertEqual((finished.returncode, finished.stdout), (2, ""), options)
            self.assertEqual(finished.stderr.count("stridemesh: "), 1, finished.stderr)


if __name__ == "__main__":
    unittest.main()
