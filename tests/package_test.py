"""An outside project uses the library, both as an installed package and as a subdirectory."""

import os
import unittest

import numpy as np

from harness import BUILD_DIR, SOURCE_DIR, ProgramTest

CMAKE = os.environ.get("STRIDEMESH_CMAKE", "cmake")
QUICKSTART = SOURCE_DIR / "examples/quickstart"


class PackageTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        cache = (BUILD_DIR / "CMakeCache.txt").read_text().splitlines()
        wanted = ("CMAKE_GENERATOR:", "CMAKE_MAKE_PROGRAM:", "Boost_DIR:", "hwy_DIR:")
        self.same_tools = [f"-D{line}" for line in cache if line.startswith(wanted)]

    def test_the_quickstart_runs_against_the_installed_package(self) -> None:
        self.succeed(CMAKE, "--install", BUILD_DIR, "--prefix", self.folder / "first")
        prefix = (self.folder / "first").rename(self.folder / "moved")
        find_here = f"-DCMAKE_PREFIX_PATH={prefix}"
        self.succeed(CMAKE, "-S", QUICKSTART, "-B", "build", find_here, *self.same_tools)
        self.succeed(CMAKE, "--build", "build")

        matrix = np.arange(1, 36, dtype=np.int16).reshape(7, 5)
        np.save(self.folder / "in.npy", matrix)
        launch = [prefix / "bin/stridemesh", "launch", "-n", 4]
        self.succeed(*launch, "build/quickstart", "in.npy", "out.npy")
        np.fill_diagonal(matrix[::-1][:5], 0)
        np.testing.assert_array_equal(np.load(self.folder / "out.npy"), matrix, strict=True)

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
        self.succeed(CMAKE, "-S", ".", "-B", "build", "-DSTRIDEMESH_CUDA=OFF", *self.same_tools)
        self.assertTrue((self.folder / "build/stridemesh/include/stridemesh/stridemesh.h").exists())


if __name__ == "__main__":
    unittest.main()
