"""A process joins the job that it was started in, is alone on purpose, or says why it cannot join.

slurm.sh has the same under a real Slurm.
"""

import unittest

from harness import COMMAND
from scenarios import SCENARIOS, ScenarioTest

SLURM_JOB = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SLURM_STEP = SLURM_JOB | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}
PYTORCH = {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_RANK": "0"}
TORCHRUN = PYTORCH | {"TORCHELASTIC_RUN_ID": "none"}
FOREIGN = [
    (SLURM_STEP, "srun started 4 processes.*use `srun --mpi=pmi"),
    (TORCHRUN, r"torchrun.* started 4 processes.*use stridemesh.torch.context\(\)"),
    (PYTORCH | SLURM_STEP | {"SLURM_STEP_NUM_TASKS": "1"}, "torchrun.* started 4 processes"),
    ({"OMPI_COMM_WORLD_SIZE": "4"}, "Open MPI's mpirun started 4 processes.*stridemesh launch"),
    ({"PMI_SIZE": "4", "MPI_LOCALRANKID": "0"}, "MPICH's mpiexec started 4 processes"),
]


class JoiningTest(ScenarioTest):
    def size_of(self, scenario: str, **environment: str) -> str:
        finished = self.collect(self.call(SCENARIOS, scenario, **environment))
        self.assertEqual(finished.returncode, 0, finished.stderr)
        return finished.stdout

    def test_a_launcher_that_mpi_does_not_know_is_refused(self) -> None:
        for environment, cause in FOREIGN:
            with self.subTest(cause):
                finished = self.call(COMMAND, "verify", "--cases", 1, **environment)
                self.assertEqual((finished.returncode, finished.stdout), (1, ""))
                self.assertRegex(finished.stderr, cause + ".*STRIDEMESH_ALONE=1")

    def test_the_command_starts_its_own_ranks_in_a_container_that_is_set_up_for_pytorch(self):
        finished = self.call(COMMAND, "run", "-n", 2, "--device", "cpu", **PYTORCH)
        self.assertEqual(finished.returncode, 0, finished.stderr)
        self.assertIn("2 ranks on cpu, over mpi", finished.stdout)

    def test_a_foreign_launcher_is_refused_where_the_program_has_started_mpi(self) -> None:
        finished = self.collect(self.call(SCENARIOS, "caller_owned_world", **TORCHRUN))
        self.assertIn("started 4 processes", finished.stderr)

    def test_a_process_may_ask_to_be_alone(self) -> None:
        for environment, _ in FOREIGN:
            self.assertEqual(self.size_of("alone", **environment), "0 of 1\n")
            self.assertEqual(self.size_of("size", STRIDEMESH_ALONE="1", **environment), "0 of 1\n")
        self.assertEqual(self.passes("alone", 2), "0 of 1\n" * 2)
        self.assertEqual(self.passes("size", 2, STRIDEMESH_ALONE="1"), "0 of 1\n" * 2)
        finished = self.call(COMMAND, "verify", STRIDEMESH_ALONE="maybe")
        self.assertEqual(finished.returncode, 2)
        self.assertIn("STRIDEMESH_ALONE='maybe' as a switch", finished.stderr)

    def test_one_process_is_one_rank(self) -> None:
        for environment in [
            SLURM_JOB,
            SLURM_STEP | {"SLURM_STEP_NUM_TASKS": "1"},
            TORCHRUN | {"WORLD_SIZE": "1"},
            {"WORLD_SIZE": "4"},
        ]:
            self.assertEqual(self.size_of("size", **environment), "0 of 1\n")

    def test_ranks_join_through_a_wrapper_and_inside_a_pytorch_job(self) -> None:
        wrapper = ["sh", "-c", '"$@"; true', "sh"]
        finished = self.call(COMMAND, "launch", "-n", 2, *wrapper, SCENARIOS, "size", **TORCHRUN)
        self.assertEqual(self.collect(finished).stdout, "0 of 2\n1 of 2\n", finished.stderr)

    def test_the_child_of_a_rank_is_alone(self) -> None:
        output = self.passes("parent", 2, CHILD=f"'{SCENARIOS}' size")
        self.assertEqual(output, "0 of 1\n" * 2)

    def test_the_child_of_a_rank_may_start_a_job(self) -> None:
        output = self.passes("parent", 1, CHILD=f"'{COMMAND}' launch -n 2 '{SCENARIOS}' size")
        self.assertEqual(output, "0 of 2\n1 of 2\n")

    def test_the_parts_of_a_job_take_different_devices(self) -> None:
        expected = "".join(f"rank {rank} takes {rank}, or {7 - rank}\n" for rank in range(4))
        self.assertEqual(self.passes("devices", 4), expected)

    def test_a_rank_never_starts_mpi(self) -> None:
        self.fails("never_starts", "s of waiting for MPI to start", STRIDEMESH_TIMEOUT="0.5")

    def test_a_rank_never_comes_to_make_a_context(self) -> None:
        self.fails("never_comes", "[init] rank 0 timed out after 0.5 s of waiting for the other")

    def test_a_rank_has_left_before_a_context_is_made(self) -> None:
        self.fails("left_before", "[init] rank 0 is waiting for rank 1, which has already finished")


if __name__ == "__main__":
    unittest.main()
