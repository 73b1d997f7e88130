"""What the testing kit reports when tests fail, on threads and under mpirun."""

import json
import unittest

from harness import BUILD_DIR, COMMAND, ProgramTest

TESTS = BUILD_DIR / "bin/dist_tests"


def failing(*names: str) -> list[object]:
    chosen = ":".join(f"DISABLED_Failing.{name}" for name in names)
    return [TESTS, "--gtest_also_run_disabled_tests", f"--gtest_filter={chosen}"]


class FailuresTest(ProgramTest):
    def test_failures_on_threads_name_their_rank(self) -> None:
        finished = self.call(*failing("*"))
        self.assertEqual(finished.returncode, 1)
        self.assertRegex(finished.stdout, r"actual: 2 vs 2\n.*trace:\n.*: on rank 2 of 3")
        self.assertIn("exception on rank 1 of 3: out of luck", finished.stdout)
        self.assertIn("exception on rank 0 of 2: [barrier]", finished.stdout)
        self.assertIn("[  PASSED  ] 1 test.", finished.stdout)

    def test_every_rank_exits_alike_and_rank_0_reports_for_all(self) -> None:
        tests = failing("OnOneRank", "ByAnException", "WhereThereAreFourRanks", "Never")
        tell_code = ["sh", "-c", '"$@"; echo "exit code $?"', "sh"]
        flags = ["--gtest_shuffle", "--gtest_output=json:report.json"]
        output = self.succeed(COMMAND, "launch", "-n", 3, *tell_code, *tests, *flags)
        self.assertEqual(output.count("exit code 1"), 3, output)
        self.assertEqual(output.count("[rank "), 2, output)
        for line in [
            "[rank 2] DISABLED_Failing.OnOneRank failed at",
            "FAILED  DISABLED_Failing.OnOneRank on rank 2",
            "exception on rank 1 of 3: out of luck",
            "skipped DISABLED_Failing.WhereThereAreFourRanks",
            "1 passed, 2 failed, 1 skipped, on 3 ranks",
        ]:
            self.assertEqual(output.count(line), 1, f"{line}\n{output}")
        self.assertEqual(json.loads((self.folder / "report.json").read_text())["failures"], 2)

    def test_a_rank_that_leaves_its_peer_waiting_fails_the_job(self) -> None:
        tests = failing("WhileTheOthersWait")
        finished = self.call(COMMAND, "launch", "-n", 2, *tests, STRIDEMESH_TIMEOUT="2")
        self.assertNotEqual(finished.returncode, 0)
        self.assertIn("[rank 1] DISABLED_Failing.WhileTheOthersWait failed at", finished.stdout)

    def test_unknown_flags_are_refused(self) -> None:
        for flags in [["--device=tpu"], ["--comm=nccl", "--device=cpu"]]:
            finished = self.call(TESTS, *flags)
            self.assertEqual(finished.returncode, 2)
            self.assertIn("usage:", finished.stdout)


if __name__ == "__main__":
    unittest.main()
