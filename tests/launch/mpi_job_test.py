"""A job under the real mpirun ends, with the right status and cause, whatever one rank does."""

import json
import os
import re
import unittest
from collections import Counter

from scenarios import ScenarioTest

MISMATCH = "the ranks are not running the same op:"


class MpiJobTest(ScenarioTest):
    def trace(self, name: str = "trace.json") -> list[dict[str, object]]:
        events: list[dict[str, object]] = json.loads((self.folder / name).read_text())[
            "traceEvents"
        ]
        return events

    def test_every_rank_catches_a_mismatch_and_the_job_ends_well(self) -> None:
        for scenario, usual, other in [
            ("op", r"gather \(op 1\) from float16", r"barrier \(op 1\)"),
            ("shape", r"reshard_async .* \(6, 6\)", r"reshard_async .* \(9, 6\)"),
            ("dtype", r"gather .* from float16", r"gather .* from bfloat16"),
            ("layout", r"gather .* dim 0 over", r"gather .* dim 1 over"),
        ]:
            with self.subTest(scenario):
                output = self.passes(scenario, 3)
                self.assertEqual(output.count(MISMATCH), 3)
                self.assertEqual(len(re.findall(f"ranks 0, 2 asked for {usual}", output)), 3)
                self.assertEqual(len(re.findall(f"rank 1 asked for {other}", output)), 3)
                self.assertEqual(output.count("finalized"), 3)

    def test_a_rank_that_is_a_step_ahead_means_another_tensor(self) -> None:
        output = self.passes("local", 3)
        self.assertEqual(output.count("on rank 1 it comes from add with 1"), 3)
        self.assertEqual(output.count("finalized"), 3)

    def test_a_program_that_caught_a_mismatch_keeps_its_own_status(self) -> None:
        self.assertEqual(self.fails("own_status", "finalized").returncode, 42)

    def test_a_rank_has_another_mesh(self) -> None:
        self.fails("mesh", "on another set of", ranks=3)

    def test_the_environment_switches_fingerprints(self) -> None:
        self.passes("traced", 2, STRIDEMESH_FINGERPRINTS="0", STRIDEMESH_TRACE="trace.json")
        names = {event.get("name") for event in self.trace()}
        self.assertIn("send", names)
        self.assertNotIn("fingerprint", names)
        self.fails("traced", "'maybe' as a switch", STRIDEMESH_FINGERPRINTS="maybe")

    def test_a_rank_exits_with_an_error(self) -> None:
        self.fails("exits", "rank 1, which has already finished with status 7", ranks=4)

    def test_a_rank_exits_with_an_error_while_nobody_waits_for_it(self) -> None:
        self.assertEqual(self.fails("exits_unseen", "").returncode, 7)

    def test_a_rank_runs_out_of_memory(self) -> None:
        self.fails("memory", "[reshard] rank 1 failed in reshard: [allocate] out of host memory")

    def test_a_wait_is_interrupted(self) -> None:
        self.fails("interrupted", "the user's interrupt")

    def test_every_rank_hears_which_one_was_late(self) -> None:
        output = self.fails("comes_after_all", "[gather]", ranks=4).stdout
        self.assertEqual(output.count("timed out after 3 s of waiting for rank 1;"), 4, output)

    def test_a_host_program_finalizes_on_one_rank(self) -> None:
        self.fails("guest_leaves", "waiting for rank 1, which has already finished")

    def test_a_job_prints_and_writes_nothing_unasked(self) -> None:
        finished = self.run_job("traced", 2)
        self.assertEqual((finished.returncode, finished.stdout, finished.stderr), (0, "", ""))
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_the_trace_has_each_ranks_ops_copies_and_messages(self) -> None:
        (self.folder / "trace.json").write_text("an older trace" * 10000)
        self.passes("traced", 2, STRIDEMESH_TRACE="trace.json")
        for rank in range(2):
            events = [event for event in self.trace() if event["pid"] == rank]
            seen = Counter((event.get("cat"), event.get("name")) for event in events)
            self.assertEqual(seen["op", "gather"], 1)
            self.assertEqual(seen["op", "reshard_async"], 1)
            self.assertEqual(seen["copy", "prepare_data"], 1)
            self.assertEqual(seen["copy", "write_back"], 1)
            self.assertEqual(
                [event["args"] for event in events if event.get("name") == "send"],
                [{"what": f"{size} bytes to rank {1 - rank}"} for size in (36, 18)],
            )
            phases = Counter(event["ph"] for event in events)
            self.assertEqual(phases["B"], phases["E"])

    def test_a_trace_for_each_rank_is_complete_after_a_failure(self) -> None:
        self.fails("late", "timed out", STRIDEMESH_TIMEOUT="1.5", STRIDEMESH_TRACE="%r.json")
        self.assertIn("CommError", [event.get("name") for event in self.trace("0.json")])
        self.assertIn("init", [event.get("name") for event in self.trace("1.json")], "killed")

    def test_a_trace_that_cannot_be_written_is_an_error(self) -> None:
        self.fails("traced", "cannot write no/folder.json", STRIDEMESH_TRACE="no/folder.json")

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
        self.fails("long", "[probe] rank 0 sent 8 bytes, but rank 1 expected 4")

    def test_faults_are_found_without_shared_memory_too(self) -> None:
        for scenario, cause in [
            ("short", "[probe] rank 0 sent 4 bytes, but rank 1 expected 8"),
            ("long", "[probe] rank 0 sent more bytes, but rank 1 expected 4"),
            ("returns", "[barrier] rank 0 is waiting for rank 1, which has already finished"),
        ]:
            self.fails(scenario, cause, STRIDEMESH_DIRECT_COPIES="0")

    def test_a_rank_may_finish_long_before_the_others(self) -> None:
        self.passes("apart", 3)

    def test_long_messages_go_in_chunks(self) -> None:
        self.passes("chunks", 2)

    @unittest.skipUnless(
        os.environ.get("STRIDEMESH_SLOW_TESTS", "").lower() in ("1", "on", "true", "yes", "y"),
        "needs STRIDEMESH_SLOW_TESTS=1",
    )
    def test_a_message_passes_2_gib(self) -> None:
        for direct_copies in "01":
            self.passes("huge", 2, STRIDEMESH_DIRECT_COPIES=direct_copies)

    def test_a_host_program_keeps_control_of_mpi(self) -> None:
        self.assertEqual(self.passes("guest", 4), "[barrier] MPI has been finalized\n" * 4)

    def test_a_thread_that_mpi_does_not_allow_is_refused(self) -> None:
        self.fails("wrong_thread", "[barrier] MPI was started for one thread, and this is another")

    def test_a_context_outlives_main(self) -> None:
        self.passes("static", 2)


if __name__ == "__main__":
    unittest.main()
