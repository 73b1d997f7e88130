"""Products in a process that has another OpenBLAS, and the kernels that they run on."""

import os
import unittest
from pathlib import Path

import numpy as np

from harness import ProgramTest

PROBE = os.environ["BLAS_PROBE"]
OWN = os.environ["OWN_OPENBLAS"]
# NumPy's wheel has a real one, of another version and with 64-bit integers.
OTHERS = [os.environ["OTHER_OPENBLAS"], *Path(np.__file__).parents[1].glob("numpy.libs/*openblas*")]
CPU_FLAGS = set(Path("/proc/cpuinfo").read_text().split())


class BlasTest(ProgramTest):
    def probe(self, *steps: str, core: str | None = None) -> list[str]:
        setting = [] if core is None else [f"OPENBLAS_CORETYPE={core}"]
        return self.succeed("env", "-u", "OPENBLAS_CORETYPE", *setting, PROBE, *steps).splitlines()

    def test_is_right_beside_a_copy_that_was_there_first(self) -> None:
        for other in (OWN, *OTHERS):
            with self.subTest(other):
                self.assertEqual(self.probe(f"load={other}", "multiply"), ["loaded", "right"])

    def test_is_right_beside_a_copy_that_comes_later(self) -> None:
        for other in (OWN, *OTHERS):
            with self.subTest(other):
                lines = self.probe("core", f"load={other}", "multiply")
                self.assertEqual(lines[1:], ["loaded", "right"])

    def test_leaves_the_programs_threads_alone_even_during_a_product(self) -> None:
        _, chosen, during, product = self.probe(f"load={OWN}", "threads=2", "threads", "multiply")
        self.assertEqual((during, product), (chosen, "right"))

    @unittest.skipUnless({"avx2", "fma"} <= CPU_FLAGS, "it is about x86 with AVX2")
    def test_picks_kernels_by_instruction_set_and_leaves_no_setting_behind(self) -> None:
        wanted = "SkylakeX" if {"avx512vl", "avx512bw", "avx512dq"} <= CPU_FLAGS else "Haswell"
        self.assertEqual(self.probe("core"), [f"{wanted} unset"])
        self.assertEqual(self.probe("core", core=""), [f"{wanted} "])
        self.assertEqual(self.probe(f"load={OWN}", "core")[1], f"{wanted} unset")

    @unittest.skipUnless("sse4_2" in CPU_FLAGS, "it is about x86")
    def test_runs_the_kernels_that_the_user_names(self) -> None:
        self.assertEqual(
            self.probe("core", "multiply", core="Nehalem"), ["Nehalem Nehalem", "right"]
        )


if __name__ == "__main__":
    unittest.main()
