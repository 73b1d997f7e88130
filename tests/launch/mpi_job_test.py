"""A job under the real mpirun ends, with the right status and cause, whatever one rank does."""

import os
import unittest

from harness import BUILD_DIR, COMMAND, ProgramTest

SCENARIOS = BUILD_DIR / "tests/launch/mpi_scenarios"


class MpiJobTest(ProgramTest):
    def passes(self, scenario: str, ranks: int) -> str:
        return self.succeed(COMMAND, "launch", "-n", ranks, SCENARIOS, scenario)

    def fails(self, scenario: str, cause: str, **environment: str) -> None:
        finished = self.call(COMMAND, "launch", "-n", 2, SCENARIOS, scenario, **environment)
        self.assertNotEqual(finished.returncode, 0)
        self.assertIn(cause, finished.stdout + finished.stderr)

    def test_a_rank_dies_of_an_uncaught_error(self) -> None:
        self.fails("throws", "the cause")

    def test_a_rank_is_killed(self) -> None:
        self.fails("killed", "signal 9")

    def test_a_rank_returns_early(self) -> None:
        self.fails("returns", "[barrier] rank 0 is waiting for rank 1, which has already finished")

    def test_a_rank_is_late(self) -> None:
        cause = "[barrier] rank 0 timed out after 1.5 s of waiting for rank 1"
        self.fails("late", cause, STRIDEMESH_TIMEOUT="1.5")

    def test_a_message_has_another_size(self) -> None:
        self.fails("short", "[probe] rank 0 sent 4 bytes, but rank 1 expected 8")
        self.fails("long", "[probe] rank 0 sent more bytes, but rank 1 expected 4")

    def test_a_rank_may_finish_long_before_the_others(self) -> None:
        self.passes("apart", 3)

    def test_long_messages_go_in_chunks(self) -> None:
        self.passes("chunks", 2)

    @unittest.skipUnless(os.environ.get("STRIDEMESH_SLOW_TESTS"), "needs STRIDEMESH_SLOW_TESTS=1")
    def test_a_message_passes_2_gib(self) -> None:
        self.passes("huge", 2)

    def test_a_host_program_keeps_control_of_mpi(self) -> None:
        self.assertEqual(self.passes("guest", 4), "[barrier] MPI has been finalized\n" * 4)

    def test_a_context_outlives_main(self) -> None:
        self.passes("static", 2)


if __name__ == "__main__":
    unittest.main()
