"""tests/gpu.sh, run on stand-ins for a GPU, the build and the programs that it starts."""

import os
import shutil
import unittest

from harness import SOURCE_DIR, Finished, ProgramTest

# It logs its command line, and answers as the real program would, unless that line holds $FAULT_IN.
STAND_IN = r"""#!/usr/bin/env bash
line="${0##*/} $*"
echo "$line" >>"$CALLS"
if [[ -n ${FAULT_IN:-} && $line == *$FAULT_IN* ]]; then eval "$FAULT"; fi
case $line in
  nvidia-smi*) echo "GPU 0: a stand-in" ;;
  *--json*)
    [[ $line =~ --comm\ ([a-z]+) ]]
    echo '{"verified":true,"bytes_moved":8,"tensors":5,"device":"cuda",'
    echo "\"comm\":\"${BASH_REMATCH[1]}\"}" ;;
  *launch* | *pytest*) echo "12 passed, 0 failed" ;;
  run.sh*) echo "the benchmark's table" ;;
  *_tests*) echo "[  PASSED  ] 12 tests." ;;
esac
"""
PROGRAMS = "nvidia-smi cmake compute-sanitizer stand-in-python stridemesh local_tests dist_tests"


class GpuScriptTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        for name in ("bin", "bench", "launch", "tests"):
            (self.folder / name).mkdir()
        for name in ("tests/gpu.sh", "launch/setup.sh"):
            shutil.copy(SOURCE_DIR / name, self.folder / name)
        for name in ("bench/run.sh", *(f"bin/{program}" for program in PROGRAMS.split())):
            (self.folder / name).write_text(STAND_IN)
            (self.folder / name).chmod(0o755)

    def run_script(self, *steps: str, **environment: str) -> Finished:
        calls = self.folder / "calls"
        calls.write_text("")
        settings = {
            "PATH": f"{self.folder}/bin:{os.environ['PATH']}",
            "PYTHON": "stand-in-python",
            "STRIDEMESH_BUILD_DIR": str(self.folder),
            "CALLS": str(calls),
        }
        finished = self.call(self.folder / "tests/gpu.sh", *steps, **settings | environment)
        self.calls = calls.read_text()
        return finished

    def test_runs_every_check_and_the_benchmark_last(self) -> None:
        finished = self.run_script(FAULT_IN="racecheck", FAULT='sleep 1; echo ended >>"$CALLS"')
        self.assertEqual(finished.returncode, 0, finished.stderr)
        self.assertIn("the benchmark's table", finished.stdout)
        for comm in ("nccl", "mpi"):
            for ranks in (2, 4):
                self.assertIn(f"verify -n {ranks} --device cuda --comm {comm} ", self.calls)
        for call in ("-DSTRIDEMESH_CUDA=ON", "--tool memcheck", "--comm=nccl", "-m pytest"):
            self.assertIn(call, self.calls)
        self.assertRegex(self.calls, r"(?s)\nended\n.*run.sh --device cuda")

    def test_goes_on_after_a_fault_and_names_it(self) -> None:
        faults = [
            ("racecheck", "exit 1", "racecheck: it ended with status 1"),
            ("local_tests*=[*]/cuda", "echo no GPU was found", "kernels: it found no GPU"),
            ("launch -n 3", "echo 0 passed; exit", "nccl-3: its output lacks"),
            ("verify -n 4*nccl", "line='--comm mpi --json'", "verify-nccl-4: its output lacks"),
        ]
        for where, fault, message in faults:
            with self.subTest(where):
                finished = self.run_script(FAULT_IN=where, FAULT=fault)
                self.assertEqual(finished.returncode, 1)
                self.assertIn(f"FAILED {message}", finished.stderr)
                self.assertEqual(finished.stderr.count("FAILED"), 1)
                self.assertIn("the benchmark's table", finished.stdout)

    def test_a_hang_ends_at_the_deadline(self) -> None:
        hang = {"FAULT_IN": "local_tests", "FAULT": "exec sleep 600"}
        finished = self.run_script("tests", STRIDEMESH_GPU_SECONDS="3", **hang)
        self.assertEqual(finished.returncode, 1)
        self.assertRegex(finished.stderr, r"FAILED kernels: (it took more than|no time was left)")
        self.assertIn("FAILED nccl-4: no time was left", finished.stderr)

    def test_refuses_to_start_on_bad_input_or_with_no_gpu_or_build(self) -> None:
        self.assertEqual(self.run_script("build", "tset").returncode, 2)
        self.assertEqual(self.calls, "")
        self.assertEqual(self.run_script(STRIDEMESH_GPU_SECONDS="1m").returncode, 2)
        self.assertIn("finds no GPU", self.run_script(FAULT_IN="nvidia", FAULT="exit 9").stderr)
        self.assertNotEqual(self.run_script(FAULT_IN="--build", FAULT="exit 1").returncode, 0)
        self.assertNotIn("--gtest", self.calls)


if __name__ == "__main__":
    unittest.main()
