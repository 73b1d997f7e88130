"""What launch/demo.sh installs and configures, on made-up machines with stand-in programs."""

import os
import re
import shutil
import unittest
from pathlib import Path

from harness import SOURCE_DIR, Finished, ProgramTest

# It logs its command line and does the least that the real program would. After the line that
# matters, listings go on for longer than a pipe holds, so a reader that stops there kills it.
STAND_IN = r"""#!/usr/bin/env bash
line="${0##*/} $*"
echo "$line" >>"$MACHINE/calls"
if [[ -n ${FAULT_IN:-} && $line == *$FAULT_IN* ]]; then exit 100; fi
case $line in
  apt-cache*) echo "  Depends: libboost${DEFAULT_BOOST:-1.74}-dev"; exec seq 100000 ;;
  apt-get*download*) : >boost.deb ;;
  dpkg-deb*)
    mkdir -p usr/include/boost
    echo '#define BOOST_VERSION 108100' >usr/include/boost/version.hpp ;;
  nvidia-smi*) echo "GPU 0: a stand-in"; exec seq 100000 ;;
  sudo*) exec "$@" ;;
  mpic*-show) echo "a-compiler -I${0%/bin/*}/include/mpi -lmpi" ;;
  mpic* | g++*) exit 1 ;;
  cmake\ -S*)
    : >"$4/build.ninja"
    for word; do
      [[ $word =~ ^-D([A-Z_]+)=(.*) ]] || continue
      touch "$4/CMakeCache.txt"
      sed -i "/^${BASH_REMATCH[1]}:/d" "$4/CMakeCache.txt"
      echo "${BASH_REMATCH[1]}:STRING=${BASH_REMATCH[2]}" >>"$4/CMakeCache.txt"
    done ;;
esac
"""
REAL_PROGRAMS = "awk bash dirname env id mkdir mv nproc readlink rm sed seq touch"
STAND_INS = "apt-cache apt-get cmake dpkg-deb g++ ninja sudo"
OPEN_MPI = ["openmpi-bin", "libopenmpi-dev"]


class DemoTest(ProgramTest):
    def setUp(self) -> None:
        """A machine that lacks only Boost and MPI."""
        super().setUp()
        self.usr = self.folder / "usr"
        shutil.copy(SOURCE_DIR / "launch/demo.sh", self.write("launch/demo.sh"))
        setup = (SOURCE_DIR / "launch/setup.sh").read_text()
        self.write("launch/setup.sh", f"{setup}\nsystem_prefixes=('{self.usr}')\n")
        for name in ("include/hwy/highway.h", "include/CLI/CLI.hpp", "lib/libopenblas.so.0"):
            self.write(f"usr/{name}")
        self.write("usr/include/ucp/api/ucp.h")
        self.write("usr/include/zlib.h")
        for name in (*(f"usr/bin/{name}" for name in STAND_INS.split()), "build/bin/stridemesh"):
            self.write(name, STAND_IN)
        for name in REAL_PROGRAMS.split():
            (self.usr / "bin" / name).symlink_to(shutil.which(name))

    def write(self, name: str, text: str = "") -> Path:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return path

    def add_boost(self, version: int) -> None:
        self.write("usr/include/boost/version.hpp", f"#define BOOST_VERSION {version}\n")

    def add_mpi(self, prefix: str, suffix: str = "", headers: bool = True) -> str:
        """Returns the options that choose it."""
        mpicxx = self.write(f"{prefix}/bin/mpicxx{suffix}", STAND_IN)
        mpiexec = self.write(f"{prefix}/bin/mpiexec{suffix}", STAND_IN)
        if headers:
            self.write(f"{prefix}/include/mpi/mpi.h")
        return f"-DMPI_CXX_COMPILER={mpicxx} -DMPIEXEC_EXECUTABLE={mpiexec}"

    def make_default(self, name: str, suffix: str) -> None:
        alternative = self.folder / "etc/alternatives" / name
        alternative.parent.mkdir(parents=True, exist_ok=True)
        alternative.symlink_to(self.usr / "bin" / f"{name}{suffix}")
        (self.usr / "bin" / name).symlink_to(alternative)

    def try_demo(self, **environment: str) -> Finished:
        calls = self.write("calls")
        settings = {"PATH": f"{self.usr}/bin", "MACHINE": str(self.folder)} | environment
        words = [f"{name}={value}" for name, value in settings.items()]
        finished = self.call("env", "-i", *words, self.folder / "launch/demo.sh", "--json")
        self.calls = calls.read_text()
        self.installed = " ".join(
            re.findall(r"(?m)^apt-get .*--no-remove (.*)", self.calls)
        ).split()
        return finished

    def demo(self, **environment: str) -> None:
        finished = self.try_demo(**environment)
        self.assertEqual(finished.returncode, 0, finished.stderr)
        self.assertRegex(self.calls, r"cmake --build .*\nstridemesh run -n 4 --json\n$")

    def test_a_fresh_machine_gets_open_mpi_and_a_new_enough_boost(self) -> None:
        for default, wanted in (("1.74", "1.81"), ("1.67", "1.81"), ("1.83", "1.83")):
            self.demo(DEFAULT_BOOST=default)
            self.assertEqual(self.installed, [*OPEN_MPI, f"libboost{wanted}-dev"])

    def test_ucx_is_installed_only_where_that_is_possible(self) -> None:
        self.add_boost(108100)
        self.add_mpi("usr")
        (self.usr / "include/ucp/api/ucp.h").unlink()
        self.demo()
        self.assertEqual(self.installed, ["libucx-dev"])
        (self.usr / "bin/apt-get").unlink()
        self.demo()

    def test_a_gpu_is_seen_however_long_the_listing(self) -> None:
        self.write("usr/bin/nvidia-smi", STAND_IN)
        self.demo()
        self.assertIn("-DSTRIDEMESH_CUDA=AUTO", self.calls)

    def test_an_old_boost_stays_and_a_half_configured_folder_is_completed(self) -> None:
        self.add_mpi("usr")
        self.add_boost(107400)
        self.write("build/CMakeCache.txt", "Boost_DIR:PATH=Boost_DIR-NOTFOUND\n")
        failed = self.try_demo(FAULT_IN="dpkg-deb")
        self.assertEqual(failed.returncode, 1)
        self.assertIn("could not fetch libboost1.81-dev", failed.stderr)

        self.demo()
        self.assertRegex(self.calls, r"(?s)download libboost1.81-dev\n.*cmake -S")
        self.assertNotRegex(self.calls, " (install|remove|purge) ")
        self.assertTrue((self.folder / "build-boost/usr/include/boost/version.hpp").exists())
        self.demo()
        self.assertNotRegex(self.calls, "apt-get|cmake -S")

    def test_the_mpi_in_sight_is_used_though_its_wrapper_cannot_compile(self) -> None:
        self.add_boost(108100)
        self.add_mpi("usr")
        options = self.add_mpi("conda")
        for setting in (
            {"PATH": f"{self.folder}/conda/bin:{self.usr}/bin"},
            {"CMAKE_PREFIX_PATH": f"/nowhere:{self.folder}/conda"},
            {"MPI_HOME": f"{self.folder}/conda"},
            {"MPICXX": "conda/bin/mpicxx"},
        ):
            with self.subTest(setting):
                self.demo(**setting)
                self.assertIn(options, self.calls)
                self.assertNotIn("apt-get", self.calls)
                for name in ("build.ninja", "CMakeCache.txt"):
                    (self.folder / "build" / name).unlink()

    def test_the_launcher_is_the_wrappers_own_whatever_the_default(self) -> None:
        options = self.add_mpi("usr", ".mpich")
        self.add_mpi("usr", ".openmpi")
        self.make_default("mpicxx", ".mpich")
        self.make_default("mpiexec", ".openmpi")
        self.demo()
        self.assertIn(options, self.calls)

    def test_a_folder_keeps_its_mpi_until_another_is_named(self) -> None:
        self.add_boost(108100)
        options = self.add_mpi("usr", ".mpich")
        self.add_mpi("module")
        self.demo(MPI_HOME=f"{self.folder}/module")
        self.demo()
        self.assertNotRegex(self.calls, "apt-get|cmake -S")
        self.demo(MPICXX="mpicxx.mpich")
        self.assertIn(f"-U MPI_* -U MPIEXEC_EXECUTABLE {options}", self.calls)

    def test_mpich_without_headers_gets_its_own(self) -> None:
        self.add_boost(108100)
        self.add_mpi("usr", ".mpich", headers=False)
        self.make_default("mpiexec", ".mpich")
        self.demo()
        self.assertEqual(self.installed, ["mpich", "libmpich-dev"])

    def test_an_mpi_that_cannot_be_used_is_named_and_not_replaced(self) -> None:
        self.add_mpi("vendor", headers=False)
        for setting, message in (
            ({"MPICXX": "mpicxx.none"}, "cannot find mpicxx.none"),
            ({"MPI_HOME": "/nowhere"}, "cannot find /nowhere/bin/mpicxx"),
            ({"PATH": f"{self.folder}/vendor/bin:{self.usr}/bin"}, "vendor/bin/mpicxx belongs to"),
        ):
            with self.subTest(setting):
                finished = self.try_demo(**setting)
                self.assertNotEqual(finished.returncode, 0)
                self.assertIn(message, finished.stderr)
                self.assertNotRegex(self.calls, "apt-get|cmake")


class PipesTest(unittest.TestCase):
    """Under pipefail, a reader that stops early fails its pipe whenever the writer is slower."""

    EARLY = re.compile(
        r"(?<!\|)\|&?[\s\\]*(head|read|cmp|grep[^|\n]* (-\w*[qml]|--quiet)|awk[^|\n]*exit"
        r"|sed[^|\n]*[\d/;' ]q)\d*\b"
    )

    def test_no_script_has_one(self) -> None:
        scripts = [SOURCE_DIR / ".ci/run"]
        for name in os.listdir(SOURCE_DIR):
            if not name.startswith(("build", ".")):
                scripts += (SOURCE_DIR / name).rglob("*.sh")
        self.assertIn(SOURCE_DIR / "launch/setup.sh", scripts)
        for script in scripts:
            self.assertIsNone(self.EARLY.search(script.read_text()), script)

    def test_each_kind_is_found(self) -> None:
        for reader in ("grep -q x", "grep -Eq x", "grep -m1 x", "\n  head -n 1", "sed 1q"):
            self.assertRegex(f"ls | {reader}", self.EARLY)
        for line in ("true || grep -q x file", "ls | grep -Ev x", "ls | sed -n 1p"):
            self.assertNotRegex(line, self.EARLY)


if __name__ == "__main__":
    unittest.main()
