"""What the testing kit reports when tests fail, on threads and under mpirun."""

import unittest
from xml.etree import ElementTree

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
        self.assertIn("[  PASSED  ] 3 tests.", finished.stdout)
        self.assertIn("[  SKIPPED ] 1 test,", finished.stdout)

    def run_job(self, tests: list[object]) -> tuple[int, list[str], dict[str, ElementTree.Element]]:
        """The job's status, each rank's output with rank 0's first, and the report's tests."""
        to_file = ["sh", "-c", '"$@" >$$.out; code=$?; echo "exit code $code" >>$$.out', "sh"]
        flags = ["--gtest_shuffle", "--gtest_output=xml:report.xml"]
        # No wait may end by the timeout: the harness would give up first.
        launch = [COMMAND, "launch", "-n", 3]
        finished = self.call(*launch, *to_file, *tests, *flags, STRIDEMESH_TIMEOUT="600")
        outputs = [file.read_text() for file in self.folder.glob("*.out")]
        outputs.sort(key=lambda output: "shuffled by seed" not in output)
        report = ElementTree.parse(self.folder / "report.xml")
        cases = {case.attrib["name"]: case for case in report.iter("testcase")}
        return finished.returncode, outputs, cases

    def test_a_failure_on_one_rank_fails_that_test_alone(self) -> None:
        status, outputs, cases = self.run_job(failing("*"))
        self.assertEqual(status, 0, "every rank must have finalized MPI")
        self.assertEqual([output.splitlines()[-1] for output in outputs], ["exit code 1"] * 3)
        self.assertIn("1 passed, 6 failed, 2 skipped, on 3 ranks", outputs[0])
        for name, rank, message in [
            ("OnOneRank", 2, "actual: 2 vs 2"),
            ("ByAnException", 1, "exception on rank 1 of 3: out of luck"),
            ("WhileTheOthersWait", 1, "Expected equality"),
            ("ByAnExceptionWhileTheOthersWait", 2, "exception of an unknown type"),
            ("BeforeItsBodies", 1, "left early"),
            ("ByLeavingOutABody", 0, "all ranks must make the same calls"),
        ]:
            with self.subTest(name):
                self.assertIn(f"FAILED  DISABLED_Failing.{name} on rank {rank}\n", outputs[0])
                told = f"[rank {rank}] DISABLED_Failing.{name} failed at"
                self.assertEqual("".join(outputs).count(told), 1)
                (failure,) = cases[name].iter("failure")
                self.assertIn(message, failure.attrib["message"])
        self.assertEqual(cases["WhereThereAreFourRanks"].attrib["result"], "skipped")

    def test_a_skip_on_one_rank_is_a_skip(self) -> None:
        status, outputs, cases = self.run_job(failing("NotButSkipsOnOneRank", "Never"))
        self.assertEqual(status, 0)
        self.assertEqual([output.splitlines()[-1] for output in outputs], ["exit code 0"] * 3)
        self.assertIn("1 passed, 0 failed, 1 skipped, on 3 ranks", outputs[0])
        (skip,) = cases["NotButSkipsOnOneRank"].iter("skipped")
        self.assertIn('[rank 1] not "today"', skip.attrib["message"])

    def test_unknown_flags_are_refused(self) -> None:
        for flags in [["--device=tpu"], ["--comm=nccl", "--device=cpu"]]:
            finished = self.call(TESTS, *flags)
            self.assertEqual(finished.returncode, 2)
            self.assertIn("usage:", finished.stdout)


if __name__ == "__main__":
    unittest.main()
