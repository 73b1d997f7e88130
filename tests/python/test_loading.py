"""The library as the wheel has it: MPI is loaded when it is first needed."""

import re

import pytest

from jobs import BUILD_DIR, COMMAND, call, outputs_of, python, succeed

FOLDER = BUILD_DIR / "without_mpi"
LOADING = {"LD_LIBRARY_PATH": str(FOLDER)}
MAPS = "print(open('/proc/self/maps').read())"

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the build has not found mpi.h")


def error_of(source: str, **environment: str) -> str:
    finished = call(*python(source), **LOADING, **environment)
    assert finished.returncode == 1, finished.stderr
    return finished.stderr.splitlines()[-1]


def test_the_library_links_neither_mpi_nor_cuda() -> None:
    needed = re.findall(r"NEEDED.*\[(.*)\]", succeed("readelf", "-d", FOLDER / "libstridemesh.so"))
    assert "libc.so.6" in needed
    assert [name for name in needed if re.search("mpi|nccl|cuda|cublas", name)] == []


def test_threads_and_a_rank_alone_load_neither_mpi_nor_nccl() -> None:
    maps = succeed(*python(f"sm.init(device='cpu'); sm.run_threads(2, id); {MAPS}"), **LOADING)
    assert str(FOLDER) in maps
    assert not re.search("libnccl|libstridemesh_", maps)


def test_ranks_load_mpi_and_join_their_job() -> None:
    source = """
        ctx = sm.init(device="cpu")
        x = sm.from_local([ctx.rank], sm.ProcessMesh(ctx, 2), "S0")
        print(ctx.comm_name, x.tolist(), "/libstridemesh_" in open("/proc/self/maps").read())
    """
    assert outputs_of(2, *python(source), **LOADING) == ["mpi [0, 1] True\n"] * 2


def test_mpi4py_shares_its_mpi_but_not_with_a_forked_child() -> None:
    source = """
        import os
        from mpi4py import MPI
        if os.fork() == 0:
            os._exit(sm.init(device="cpu").world_size)
        alone = os.waitstatus_to_exitcode(os.wait()[1])
        print(alone, sm.init("cpu", MPI.COMM_SELF).world_size, sm.init("cpu").world_size)
    """
    assert outputs_of(2, *python(source), **LOADING) == ["1 1 2\n"] * 2


@pytest.mark.parametrize(
    ("library", "cause"),
    [
        ("/nowhere/libmpi.so", "cannot load STRIDEMESH_MPI_LIBRARY: /nowhere/libmpi.so"),
        ("libz.so.1", "libz.so.1 has neither Open MPI's ABI nor MPICH's"),
    ],
)
def test_a_library_that_is_no_mpi_is_refused(library: str, cause: str) -> None:
    assert cause in error_of("sm.init('cpu', 'mpi')", STRIDEMESH_MPI_LIBRARY=library)


def test_no_mpi_is_needed_to_be_alone_or_to_hear_of_torchrun() -> None:
    no_mpi = {"STRIDEMESH_MPI_LIBRARY": "/nowhere/libmpi.so"}
    alone = python("print(sm.init('cpu').world_size)")
    assert succeed(*alone, **LOADING, **no_mpi, PMI_RANK="0", PMI_SIZE="1") == "1\n"
    error = error_of("sm.init('cpu')", **no_mpi, RANK="0", WORLD_SIZE="2")
    assert "use stridemesh.torch.context()" in error


def test_the_command_loads_mpi() -> None:
    report = succeed(COMMAND, "run", "-n", 2, "--device", "cpu", **LOADING)
    assert "2 ranks on cpu, over mpi" in report
