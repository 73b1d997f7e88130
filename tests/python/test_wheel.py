"""A wheel, made from pyproject.toml and the compiled build tree, in a fresh venv elsewhere."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np

from jobs import BUILD_DIR, SOURCE_DIR, succeed

# It stands in for the project's own, and installs what that has compiled.
CMAKE_PROJECT = f"""
cmake_minimum_required(VERSION 3.22)
project(compiled NONE)
install(SCRIPT "{BUILD_DIR}/cmake_install.cmake" COMPONENT python)
"""


def test_the_wheel_runs_the_main_job(tmp_path: Path) -> None:
    (tmp_path / "CMakeLists.txt").write_text(CMAKE_PROJECT)
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    offline = ["--no-index", "--no-deps"]
    setting = f"--config-settings=cmake.source-dir={tmp_path}"
    succeed(*pip, "wheel", *offline, "--no-build-isolation", setting, SOURCE_DIR, cwd=tmp_path)

    programs = tmp_path / "venv/bin"
    succeed(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    (wheel,) = tmp_path.glob("*.whl")
    succeed(*pip, "--python", programs / "python", "install", *offline, wheel, PYTHONPATH="")
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / folder.name).symlink_to(folder)
    assert {"py.typed", "_core.pyi"} <= {path.name for path in packages.glob("stridemesh/*")}

    for binary in (*packages.glob("stridemesh/_core*.so"), packages / "stridemesh/bin/stridemesh"):
        (library,) = re.findall(r"libstridemesh\S* => (\S+)", succeed("ldd", binary))
        assert Path(library).resolve().parent == packages.resolve() / "stridemesh/lib"

    def run(*words: object) -> str:
        return succeed(programs / "stridemesh", *words, cwd=tmp_path, PYTHONPATH="")

    assert json.loads(run("run", "-n", 2, "--device", "cpu", "--json"))["verified"]
    tour = shutil.copy(SOURCE_DIR / "examples/numpy_tour.py", tmp_path)
    assert "resharded" in run("launch", "-n", 4, programs / "python", tour, "--mpi")


def test_the_bindings_read_no_python_object_directly() -> None:
    """Only a build for the stable ABI would refuse that, and it needs Python 3.12."""
    sources = [*SOURCE_DIR.glob("python/*.cpp"), *SOURCE_DIR.glob("python/*.h")]
    direct = re.compile(r"->(tp|ob|ma)_|\bPy\w+_(GET|SET|AS)_[A-Z]+\b")
    assert [path.name for path in sources if direct.search(path.read_text())] == ["stable_abi.h"]
