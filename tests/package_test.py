"""An outside project uses the library, both as an installed package and as a subdirectory."""

import json
import os
import re
import unittest
from pathlib import Path

import numpy as np

from harness import BUILD_DIR, SOURCE_DIR, ProgramTest

CMAKE = os.environ.get("STRIDEMESH_CMAKE", "cmake")
QUICKSTART = SOURCE_DIR / "examples/quickstart"
KIT_EXAMPLE = SOURCE_DIR / "examples/testing"
WITHOUT_GTEST = "-DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON"
VENDOR = SOURCE_DIR / "tests/vendor"
PLUGIN = SOURCE_DIR / "tests/plugin"


class PackageTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        cache = (BUILD_DIR / "CMakeCache.txt").read_text().splitlines()
        wanted = ("CMAKE_GENERATOR:", "CMAKE_MAKE_PROGRAM:", "Boost_DIR:", "hwy_DIR:")
        self.same_tools = [f"-D{line}" for line in cache if line.startswith(wanted)]

    def build_against_the_installed_package(self, project: Path) -> Path:
        self.succeed(CMAKE, "--install", BUILD_DIR, "--prefix", self.folder / "first")
        prefix = (self.folder / "first").rename(self.folder / "moved")
        find_here = f"-DCMAKE_PREFIX_PATH={prefix}"
        options = [find_here, WITHOUT_GTEST, *self.same_tools]
        self.succeed(CMAKE, "-S", project, "-B", "build", *options)
        self.succeed(CMAKE, "--build", "build")
        return prefix

    def test_the_quickstart_runs_against_the_installed_package(self) -> None:
        prefix = self.build_against_the_installed_package(QUICKSTART)
        matrix = np.arange(1, 36, dtype=np.int16).reshape(7, 5)
        np.save(self.folder / "in.npy", matrix)
        launch = [prefix / "bin/stridemesh", "launch", "-n", 4]
        self.succeed(*launch, "build/quickstart", "in.npy", "out.npy")
        np.fill_diagonal(matrix[::-1][:5], 0)
        np.testing.assert_array_equal(np.load(self.folder / "out.npy"), matrix, strict=True)

    def test_the_testing_kit_works_from_the_installed_package(self) -> None:
        self.succeed(CMAKE, "--install", BUILD_DIR, "--prefix", self.folder / "prefix")
        options = ["-S", KIT_EXAMPLE, f"-DCMAKE_PREFIX_PATH={self.folder}/prefix", *self.same_tools]
        without = self.call(CMAKE, *options, "-B", "none", WITHOUT_GTEST)
        self.assertIn("The component testing needs GoogleTest", without.stderr)
        self.assertNotEqual(without.returncode, 0)

        self.succeed(CMAKE, *options, "-B", "build")
        self.succeed(CMAKE, "--build", "build")
        output = self.succeed(Path(CMAKE).with_name("ctest"), "--test-dir", "build", "--verbose")
        self.assertRegex(output, r"example.threads \.+ +Passed")
        self.assertIn("1 passed, 0 failed, 1 skipped, on 2 ranks", output)
        self.assertIn("2 passed, 0 failed, 0 skipped, on 4 ranks", output)

    def test_a_vendor_adds_a_device_with_public_names_alone(self) -> None:
        for source in (VENDOR / "main.cpp", SOURCE_DIR / "tests/support/test_device.cpp"):
            self.assertNotIn("detail", source.read_text())
        prefix = self.build_against_the_installed_package(VENDOR)

        matrix = np.arange(35, dtype=np.float32).reshape(7, 5)
        np.save(self.folder / "in.npy", matrix)
        launch = [prefix / "bin/stridemesh", "launch", "-n", 3]
        printed = self.succeed(*launch, "build/vendor", "in.npy", "out.npy")
        self.assertCountEqual(printed.split(), ["testdev:0", "testdev:1", "testdev:2"])
        np.testing.assert_array_equal(np.load(self.folder / "out.npy"), matrix.T, strict=True)

    def test_a_program_shares_the_library_with_its_plugin_but_not_boost_json(self) -> None:
        prefix = self.build_against_the_installed_package(PLUGIN)
        seen = json.loads(self.succeed("build/host", "build/libplugin.so", "x.safetensors"))
        package_version, *macros = seen.pop("versions")
        self.assertEqual(macros, [package_version] * 2)
        self.assertEqual(seen, {"allocated": 4096, "answer": 42, "loaded": 42, "parsed": [1, 2]})

        (library,) = prefix.glob("lib*/**/libstridemesh.so")
        symbols = self.succeed("nm", "--dynamic", "--demangle", library).splitlines()
        self.assertTrue(any("stridemesh::register_kernel" in line for line in symbols))
        self.assertEqual([line for line in symbols if "boost::json" in line], [])

    def test_a_subdirectory_gives_the_library_and_nothing_else(self) -> None:
        (self.folder / "CMakeLists.txt").write_text(
            f"""
            cmake_minimum_required(VERSION 3.22)
            project(host LANGUAGES CXX)
            add_subdirectory("{SOURCE_DIR}" stridemesh)
            add_subdirectory("{QUICKSTART}" quickstart)
            if(TARGET stridemesh_command OR TARGET dist_tests OR CMAKE_BUILD_TYPE)
              message(FATAL_ERROR "stridemesh has changed its host's build")
            endif()
            """
        )
        # The second run starts from what the first has left.
        for _ in range(2):
            unset = ["env", "-u", "CUDAARCHS", "-u", "CUDACXX"]
            self.succeed(*unset, CMAKE, "-S", ".", "-B", "build", *self.same_tools)
            cache = (self.folder / "build/CMakeCache.txt").read_text()
            self.assertEqual(re.findall(r"CMAKE_CUDA_(?:ARCHITECTURES|COMPILER):.*", cache), [])
        self.assertTrue((self.folder / "build/stridemesh/include/stridemesh/stridemesh.h").exists())


if __name__ == "__main__":
    unittest.main()
