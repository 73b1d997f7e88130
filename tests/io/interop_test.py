"""NumPy and the safetensors package agree with our loads and read our saves, under mpirun."""

import itertools
import json
import math
import os
import pty
import subprocess
import unittest
import warnings
from pathlib import Path

import numpy as np
from checkpoints import FileToolTest, read_metadata, read_tensors, save_file

from harness import COMMAND, SOURCE_DIR, ProgramTest

SAMPLES = Path(os.environ.get("STRIDEMESH_SAMPLES", SOURCE_DIR.parent / "shared/data"))
CODES = ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]
SHAPES = [(), (0, 3), (5,), (7, 10), (2, 3, 5)]
LAYOUTS = [(1, 0), (3, 0), (3, -1), (4, 0), (4, -1)]  # Ranks, and the dim that they shard.


def noise(code: str, shape: tuple[int, ...]) -> np.ndarray:
    random = np.random.default_rng(len(shape))
    if code == "?":
        return np.asarray(random.random(shape) < 0.5)
    data = random.bytes(math.prod(shape) * np.dtype(code).itemsize)
    return np.frombuffer(data, code).reshape(shape)


def shard(array: np.ndarray, ranks: int, dim: int, rank: int) -> np.ndarray:
    if array.ndim == 0:
        return array
    step = -(-array.shape[dim] // ranks)
    return array.take(np.arange(array.shape[dim])[rank * step : (rank + 1) * step], axis=dim)


class Interop(FileToolTest):
    def check_npy(self, source: Path, target: Path) -> list[np.ndarray]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Python 2")
            array = np.load(source)
        if array.dtype == bool:
            array = np.asarray(array.view(np.uint8) != 0)
        if not array.dtype.isnative:
            array = array.byteswap().view(array.dtype.newbyteorder("<"))
        saved = np.load(target)
        self.assertEqual((saved.dtype, saved.shape), (array.dtype, array.shape))
        self.assertTrue(saved.tobytes() == array.tobytes())
        return [array]

    def check_safetensors(self, source: Path, target: Path) -> list[np.ndarray]:
        tensors = read_tensors(source)
        self.assertTrue(read_tensors(target) == tensors)
        if source.is_file() and target.is_file():
            self.assertEqual(read_metadata(target), read_metadata(source))
        return [
            np.frombuffer(data, f"V{len(data) // math.prod(shape)}").reshape(shape)
            for _, (_, shape, data) in sorted(tensors.items())
            if data
        ]

    def check_copies(self, sources: list[Path], ranks: int, dim: int, *options: object) -> None:
        """Checks what was saved, and apart from that what each rank loaded."""
        copies = [(s, self.folder / f"copié {ranks} {dim} {i}") for i, s in enumerate(sources)]
        arguments = [word for copy in copies for word in ("--copy", *copy)]
        result = self.tool(*arguments, "--dump", "--dim", dim, *options, mpi_ranks=ranks)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        for source, target in copies:
            with self.subTest(file=source.name, ranks=ranks, dim=dim):
                check = self.check_npy if source.suffix == ".npy" else self.check_safetensors
                arrays = check(source, target)
                for rank in range(ranks):
                    expected = b"".join(shard(a, ranks, dim, rank).tobytes() for a in arrays)
                    self.assertTrue(Path(f"{target}.rank{rank}").read_bytes() == expected)

    def every_dtype(self) -> Path:
        tensors = {f'é "{c}"\n{s}': noise(c, s) for c in CODES[:-1] for s in SHAPES}
        save_file(tensors, self.folder / "all.safetensors", {"clé": "a\tb"})
        return self.folder / "all.safetensors"

    def test_generated_files(self) -> None:
        sources = [self.every_dtype()]
        forms = itertools.cycle(itertools.product("<>", "CF", [(1, 0), (2, 0), (3, 0)]))
        for i, (code, shape) in enumerate(itertools.product(CODES, SHAPES)):
            endian, order, version = next(forms)
            array = noise(code, shape)
            array = np.asarray(array.view(array.dtype.newbyteorder(endian)), order=order)
            sources.append(self.folder / f"{i}.npy")
            with sources[-1].open("wb") as file:
                np.lib.format.write_array(file, array, version)
        for ranks, dim in LAYOUTS:
            self.check_copies(sources, ranks, dim)

    def test_folder_split_by_size(self) -> None:
        self.check_copies([self.every_dtype()], 3, -1, "--max-file-bytes", 1000)
        files = list(self.folder.glob("*/*.safetensors"))
        self.assertGreater(len(files), 5)
        for file in files:
            self.assertLessEqual(sum(len(t[2]) for t in read_tensors(file).values()), 1000)

    @unittest.skipUnless(SAMPLES.is_dir(), "there is no folder of sample files")
    def test_sample_files(self) -> None:
        sources = [*SAMPLES.rglob("*.npy"), *SAMPLES.rglob("*.safetensors")]
        sources += [index.parent for index in SAMPLES.rglob("*.index.json")]
        for records in [s for s in sources if s.name == "structured.npy"]:
            self.check_refused(records, "record")
            sources.remove(records)
        for ranks, dim in LAYOUTS:
            self.check_copies(sources, ranks, dim)

    def check_refused(self, path: Path, cause: str) -> None:
        lines = self.tool("--copy", path, "out.npy", "--threads", 3).stdout.splitlines()
        self.assertEqual([cause in line and path.name in line for line in lines], [True] * 3)

    def test_every_rank_refuses_records_and_pickles(self) -> None:
        for dtype, cause in [([("a", "f4")], "record"), (object, "pickled")]:
            np.save(self.folder / "x.npy", np.zeros(3, dtype))
            self.check_refused(self.folder / "x.npy", cause)


class Command(ProgramTest):
    def test_inspect_lists_tensors_and_escapes_names(self) -> None:
        name = "é\x1b[2J\x7f\x9b\\"
        tensors = {name: np.zeros((2, 512), "f2"), "b": np.zeros((), "i8")}
        save_file(tensors, self.folder / "model.safetensors", {"note": "a\nb"})
        lines = [" ".join(s.split()) for s in self.succeed(COMMAND, "inspect", ".").splitlines()]
        self.assertIn("é\\x1b[2J\\x7f\\u009b\\\\ float16 (2, 512) 2.0 KiB", lines)
        self.assertIn("b int64 () 8 B", lines)
        self.assertEqual(lines[-2:], ["metadata note: a\\x0ab", "2 tensors, 2.0 KiB in 1 file"])

        text = self.succeed(COMMAND, "inspect", "model.safetensors", "--json")
        self.assertTrue(text.rstrip("\n").isprintable())
        report = json.loads(text)
        listed = {t["name"]: (t["dtype"], t["shape"], t["bytes"]) for t in report["tensors"]}
        self.assertEqual(listed, {name: ("float16", [2, 512], 2048), "b": ("int64", [], 8)})
        self.assertEqual((report["bytes"], report["metadata"]), (2056, {"note": "a\nb"}))

    def test_inspect_reads_npy_and_refuses_a_cut_off_file(self) -> None:
        np.save(self.folder / "x.npy", np.zeros((2, 3), ">i2").T)
        self.assertIn("(3, 2), Fortran order", self.succeed(COMMAND, "inspect", "x.npy"))
        os.truncate(self.folder / "x.npy", 130)
        finished = self.call(COMMAND, "inspect", "x.npy")
        self.assertEqual((finished.returncode, finished.stdout), (2, ""))
        self.assertIn("x.npy: the file is cut off", finished.stderr)

    def test_progress_shows_on_a_terminal_only(self) -> None:
        np.save(self.folder / "x.npy", np.zeros((1024, 1024), "c16"))
        command = [COMMAND, "run", "-n", "2", "--input", "x.npy", "--output", "y.npy"]
        self.assertNotIn("loading", self.call(*command).stderr)
        screen, terminal = pty.openpty()
        with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
            subprocess.run(command, cwd=self.folder, stdout=stderr, stderr=stderr, check=True)
            text = b""
            while b"verified" not in text:
                text += shown.read(4096)
        for verb in [b"loading", b"saving"]:
            self.assertIn(verb + b" 16.0 MiB of 16.0 MiB (100%)", text)


if __name__ == "__main__":
    unittest.main()
