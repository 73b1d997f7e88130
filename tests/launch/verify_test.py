"""`stridemesh verify` as a user calls it."""

import json
import unittest
from typing import Any

from harness import COMMAND, ProgramTest

MOVES = ["slice", "view_dtype", "reshard", "copy_many_", "to", "cat", "index_put_"]
ARITHMETIC = ["randn", "add", "exp", "sum", "argmax", "matmul", "softmax", "cross_entropy"]
GRADIENTS = ["unfold_grad", "embedding_grad", "matmul_grad", "layer_norm_grad"]
FAMILIES = [*MOVES, *ARITHMETIC, *GRADIENTS]


class VerifyTest(ProgramTest):
    def report(self, *options: object) -> dict[str, Any]:
        return json.loads(self.succeed(COMMAND, "verify", "--device", "cpu", "--json", *options))

    def test_it_starts_its_ranks_and_shows_progress(self) -> None:
        finished = self.call(COMMAND, "verify", "-n", 3, "--cases", 100, STRIDEMESH_PROGRESS="1")
        self.assertEqual(finished.returncode, 0, finished.stdout + finished.stderr)
        self.assertRegex(finished.stdout, r"(?s)^job +3 ranks on .* 100 cases .*\nverified\n$")
        self.assertIn("verifying 1 of 100 cases (1%)", finished.stderr)

    def test_it_covers_every_family_of_ops(self) -> None:
        report = self.report("--cases", 2000)
        self.assertEqual(
            (report["verified"], report["cases"], report["failure"]), (True, 2000, None)
        )
        self.assertEqual([op for op in FAMILIES if op not in report["ops"]], [])
        self.assertLess(report["refusals"], report["tensors"] / 100)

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
        ]:
            finished = self.call(COMMAND, "verify", *options)
            self.assertEqual((finished.returncode, finished.stdout), (2, ""), options)
            self.assertEqual(finished.stderr.count("stridemesh: "), 1, finished.stderr)


if __name__ == "__main__":
    unittest.main()
