"""The stridemesh command as a user calls it, with NumPy as the oracle."""

import json
import shlex
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from harness import COMMAND, SOURCE_DIR, ProgramTest

SAMPLES = SOURCE_DIR.parent / "shared/data/npy"
MAIN_VIEW = "[::-1, 3::2].T"

View = Callable[[np.ndarray], np.ndarray]

# For a float32 array of shape (6, 5, 4). Between them they use every name.
VIEWS: list[tuple[str, View]] = [
    ("[None, ..., -9:3:2][0, 4:0:-3]", lambda a: a[None, ..., -9:3:2][0, 4:0:-3]),
    ("[3:3].T", lambda a: a[3:3].T),
    ("[5, -1, 2]", lambda a: a[5, -1, 2, ...]),
    ("narrow(0, -5, 3).select(dim=1, index=-2).flip(0, -1)", lambda a: a[1:4, -2][::-1, ::-1]),
    (".permute(2, 0, 1).transpose(0, -1)", lambda a: a.transpose(2, 0, 1).swapaxes(0, -1)),
    (".diagonal(-1, 2, 0).diagonal(offset=1)", lambda a: a.diagonal(-1, 2, 0).diagonal(1)),
    (".unfold(0, 3, 2)", lambda a: sliding_window_view(a, 3, 0)[::2]),
    ("[:, 2:3].expand(2, -1, 3, 4)", lambda a: np.broadcast_to(a[:, 2:3], (2, 6, 3, 4))),
    ("[:, 1:2, :1].squeeze(0).squeeze(1).squeeze().unsqueeze(-1)", lambda a: a[:, 1, :1]),
    (".split(4)[-1].split([1, 4], dim=1)[1].unbind(2)[3]", lambda a: a[4:, 1:, 3]),
    (".view((6, -1)).T.reshape(8, 15).flatten()", lambda a: a.reshape(6, -1).T.ravel()),
    (".T.contiguous().flatten(1).clone()", lambda a: a.T.reshape(4, 30)),
    ("[::-2].view(int16)", lambda a: a[::-2].view(np.int16)),
    (".view(complex64).as_real().as_complex().imag", lambda a: a[..., 1::2]),
    (".view(complex64).real", lambda a: a[..., ::2]),
]


def ramp(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return np.arange(1, 1 + np.prod(shape)).reshape(shape).astype(dtype)


class CommandTest(ProgramTest):
    def report(self, line: str) -> dict[str, Any]:
        return json.loads(self.succeed(COMMAND, *shlex.split(line), "--json"))

    def save(self, array: np.ndarray) -> Path:
        np.save(self.folder / "in.npy", array)
        return self.folder / "in.npy"


class RunTest(CommandTest):
    def check(self, path: Path, options: str, view: View) -> dict[str, Any]:
        report = self.report(f"run --input {shlex.quote(str(path))} {options} --output out.npy")
        expected = view(np.load(path))
        expected = expected.astype(expected.dtype.newbyteorder("="))
        self.assertTrue(report["verified"])
        self.assertEqual(tuple(report["shape"]), expected.shape)
        np.testing.assert_array_equal(np.load(self.folder / "out.npy"), expected, strict=True)
        return report

    def check_main_job(self, path: Path, ranks: int, mesh: str) -> dict[str, Any]:
        options = f"-n {ranks} --mesh {mesh} --placements S0,S1 --view '{MAIN_VIEW}' --to S1,R"
        return self.check(path, options, lambda a: a[::-1, 3::2].T)

    def test_the_main_job(self) -> None:
        report = self.check_main_job(self.save(ramp((8, 12), "uint8")), 4, "2x2")
        self.assertEqual(report["contiguized"], [True] * 4)
        flags = Path("/proc/cpuinfo").read_text().split()
        if report["device"] == "cpu" and "avx2" in flags:
            self.assertRegex(report["vectors"], "^AVX3" if "avx512bw" in flags else "^AVX2$")
        # The flip swaps the halves, so each rank lacks all of its 5x4 bytes.
        self.assertEqual(report["bytes_moved"], 4 * 20)

    def test_fortran_order_on_3_and_6_ranks(self) -> None:
        path = self.save(np.asfortranarray(ramp((7, 9, 2), ">f8")))
        self.check_main_job(path, 3, "3x1")
        self.check_main_job(path, 6, "2x3")

    def test_any_byte_but_zero_is_true(self) -> None:
        path = self.save(np.array([0, 2, 255, 1], dtype=np.uint8).view(bool))
        self.check(path, "--view '[::-1]'", lambda a: a[::-1] != 0)

    @unittest.skipUnless(SAMPLES.is_dir(), "there are no sample files")
    def test_real_files(self) -> None:
        self.check_main_job(SAMPLES / "camera_u8.npy", 4, "2x2")
        for path in sorted(SAMPLES.glob("*fortran.npy")):
            with self.subTest(path.name):
                self.check_main_job(path, 3, "3x1")
                self.check_main_job(path, 6, "2x3")

    def test_every_view(self) -> None:
        path = self.save(ramp((6, 5, 4), "float32"))
        for text, view in VIEWS:
            with self.subTest(text):
                self.check(path, f"-n 4 --placements S0,S1 --view '{text}' --to R,R", view)
        self.check(
            path,
            "-n 2 --placements R --view '[1:].as_strided((3, 2), (7, 1))' --to S0",
            lambda a: as_strided(a[1:], (3, 2), (28, 4)),
        )

    def test_partial_ragged_cyclic_and_other_meshes(self) -> None:
        path = self.save(np.where(ramp((5, 7), "int8") % 9 == 0, np.nan, ramp((5, 7), "float16")))
        for options in [
            "-n 4 --placements 'P,S0[1,4]' --to S1,R",
            "-n 4 --placements S0b2,S1b3 --to S1b1,S1b1",
            "-n 4 --placements S1,Pmax --to P,S0",
            "-n 5 --placements S0 --mesh-ranks 2,0,1 --to-ranks 3:5 --to S1",
        ]:
            with self.subTest(options):
                self.check(path, f"{options} --view '[::-1]'", lambda a: a[::-1])

    def test_a_view_moves_nothing_and_a_block_is_not_copied(self) -> None:
        report = self.report("run -n 3 --shape 9x4 --dtype bfloat16 --placements S0 --view '[4:]'")
        self.assertEqual((report["verified"], report["bytes_moved"]), (True, 0))
        self.assertEqual(report["contiguized"], [False] * 3)

    def test_one_rank_alone_and_a_job_that_is_joined(self) -> None:
        self.assertEqual(self.report("run --shape '' --dtype complex64")["shape"], [])
        lines = self.succeed(COMMAND, "launch", "-n", 2, "--", COMMAND, "run").splitlines()
        self.assertEqual([line[0] for line in lines if " yes " in line], ["0", "1"])
        self.assertEqual(lines[-1], "verified")


class PlanModelTest(CommandTest):
    def config(self, **sizes: int) -> Path:
        (self.folder / "config.json").write_text(json.dumps(sizes))
        return self.folder

    def test_a_small_model_by_hand(self) -> None:
        model = self.config(
            hidden_size=8, vocab_size=12, num_hidden_layers=2, num_attention_heads=4,
            num_key_value_heads=1, num_experts=4, moe_intermediate_size=6,
        )  # fmt: skip
        ranks = "--trainer-ranks 8 --engine-ranks 4 --ranks-per-host 2"
        plan = self.report(f"plan --model {model} --dtype bfloat16 {ranks}")
        halved = 2 * 12 * 8 + 2 * (2 * 8 * 8)  # The two tables; q and o.
        copied = 8 + 2 * (2 * 8 + 2 * 2 * 8 + 4 * 8)  # Norms, the one KV head and the router.
        experts = 2 * 4 * 3 * 6 * 8
        own = 2 * (halved // 2 + copied + experts // 4)
        self.assertEqual(plan["parameters"], halved + copied + experts)
        self.assertEqual(plan["gather_and_broadcast"]["busiest_link_bytes"], 2 * plan["parameters"])
        self.assertEqual(plan["stridemesh"]["engine_rank_bytes"], own)
        on_host = 2 * (halved + copied + experts // 2)  # What both of its ranks want comes once.
        self.assertEqual(plan["stridemesh"]["busiest_link_bytes"], on_host)
        self.assertEqual(plan["stridemesh"]["bytes_between_hosts"], 2 * on_host)
        self.assertEqual(plan["stridemesh"]["bytes_moved"], 4 * own)
        self.assertEqual(plan["planning"]["bytes_received"], own)

    def test_the_planner_agrees_on_scales_that_lie_across_ranks(self) -> None:
        model = self.config(
            hidden_size=300, vocab_size=50, num_hidden_layers=2, num_attention_heads=4,
            kv_lora_rank=130, qk_nope_head_dim=70, qk_rope_head_dim=8, v_head_dim=70,
            first_k_dense_replace=1, intermediate_size=500, n_routed_experts=6,
            n_shared_experts=1, moe_intermediate_size=200,
        )  # fmt: skip
        plan = self.report(f"plan --model {model} --trainer-ranks 7 --engine-ranks 4")
        ours = plan["stridemesh"]
        self.assertEqual(ours["engine_rank_bytes"], plan["planning"]["bytes_received"])
        # One host wants each weight and each scale, and some of them on several ranks.
        self.assertEqual(ours["trainer_host_bytes"], plan["model_bytes"])
        self.assertEqual(ours["engine_host_bytes"], plan["model_bytes"])
        self.assertGreater(ours["bytes_moved"], plan["model_bytes"])

    def test_kimi_k2_has_a_trillion_parameters(self) -> None:
        line = "plan --model kimi-k2 --dtype bfloat16 --trainer-ranks 1 --engine-ranks 16"
        text = self.succeed(COMMAND, *line.split())
        self.assertIn("This is a calculation", text)
        self.assertIn("1026.4 billion parameters", text)


class PlanTest(CommandTest):
    def test_it_predicts_what_run_moves(self) -> None:
        for options in [
            f"--mesh 2x2 --placements S0,S1 --view '{MAIN_VIEW}' --to S1,R",
            "--mesh 2x2 --placements P,S0 --to R,S1",
            "--mesh 4 --placements S1 --view '.unfold(1, 3, 1)' --to-mesh 2 --to S0",
        ]:
            with self.subTest(options):
                plan = self.report(f"plan --shape 10x13 --dtype int32 {options}")
                run = self.report(f"run -n 4 --shape 10x13 --dtype int32 {options}")
                self.assertGreater(run["bytes_moved"], 0)
                for key in ["shape", "bytes_moved"]:
                    self.assertEqual(plan[key], run[key])

    def test_options_as_people_type_them(self) -> None:
        plain = "--shape 8x8 --dtype bfloat16 --mesh 2x2 --placements S0,R --view '.view(int16)'"
        typed = "--shape 8,8 --dtype BF16 --mesh 2X2 --placements s0,r --view '.view(torch.short)'"
        plain += " --to R,S1 --to-ranks 4:8"
        typed += " --to '(Replicate(), Shard(dim=1))' --to-ranks '[4, 5-7]'"
        self.assertEqual(
            self.succeed(COMMAND, "plan", *shlex.split(typed)),
            self.succeed(COMMAND, "plan", *shlex.split(plain)),
        )

    def test_16384_ranks(self) -> None:
        layouts = "--mesh 128x128 --placements S0,S1 --to S1,S0"
        plan = self.report(f"plan --shape 8192x8192 --dtype bfloat16 {layouts}")
        # Each rank off the mesh's diagonal gets one block of 64x64 from its mirror image.
        self.assertEqual(plan["messages"], 128 * 127)
        self.assertEqual(plan["bytes_moved"], 128 * 127 * 64 * 64 * 2)

    def test_bytes_cross_between_hosts_once(self) -> None:
        layouts = "--mesh 4 --placements S0 --to-ranks 4:6 --to R --ranks-per-host 4"
        plan = self.report(f"plan --shape 4096x1024 --dtype uint8 {layouts}")
        self.assertEqual(plan["bytes_moved"], 2 * 4096 * 1024)
        self.assertEqual(plan["bytes_between_hosts"], 4096 * 1024)

    def test_it_draws_who_holds_what(self) -> None:
        line = "plan --shape 6x5 --mesh 2x2 --placements S0,R --to R,R"
        text = " ".join(self.succeed(COMMAND, *line.split()).split())
        self.assertIn("| 0:5 0:3 | 0,1 3:6 | 2,3", text)
        self.assertIn("collective all-gather", text)


class LaunchTest(CommandTest):
    def test_arguments_and_the_exit_code_pass_through(self) -> None:
        launch = [COMMAND, "launch", "-n", 3]
        self.succeed(*launch, "sh", "-c", 'printf "%s|" "$@" >$$.out', "sh", "a b", "-n", "--")
        printed = [file.read_text() for file in self.folder.glob("*.out")]
        self.assertEqual(printed, ["a b|-n|--|"] * 3)
        self.assertEqual(self.call(*launch, "--", "sh", "-c", "exit 7").returncode, 7)

    def test_mpiruns_flag_for_the_ranks(self) -> None:
        self.assertEqual(self.succeed(COMMAND, "launch", "-np", 2, "echo", "-np"), "-np\n" * 2)
        for flag in ["-np2", "-np=2", "-n=2", "--np 2", "-n 4 -np 2"]:
            self.assertEqual(self.report(f"verify --threads --cases 1 {flag}")["world_size"], 2)


class BadInputTest(CommandTest):
    def test_names_that_mean_another_kind_of_file(self) -> None:
        self.refused("run --shape 8x8 --output o.pt", "name a .npy or .safetensors file")
        self.refused("launch -n 2 train.py", "put python before it")

    def refused(self, line: str, cause: str, **environment: str) -> None:
        with self.subTest(line):
            before = sorted(self.folder.iterdir())
            finished = self.call(COMMAND, *shlex.split(line), **environment)
            self.assertEqual((finished.returncode, finished.stdout), (2, ""), finished.stderr)
            self.assertEqual(len(finished.stderr.splitlines()), 1, finished.stderr)
            self.assertRegex(finished.stderr, cause)
            self.assertEqual(sorted(self.folder.iterdir()), before)

    def test_one_message_from_a_job_of_four(self) -> None:
        (self.folder / "cut.npy").write_bytes(self.save(ramp((8, 8), "int32")).read_bytes()[:-5])
        run = "run -n 4 --output out.npy"
        self.refused(f"{run} --mesh 2x3", "2x3 needs 6 ranks, but the job has 4")
        self.refused(f"{run} --mesh 3", "3 needs 3 ranks, but the job has 4")
        self.refused(f"{run} --placements S0,S2", "dim 2")
        self.refused(f"{run} --view '.select(5, 0)'", r"\[select\] dim 5")
        self.refused(f"{run} --view '[::0]'", "step")
        self.refused(f"{run} --to S0", "placement")
        self.refused(f"{run} --input absent.npy", "absent.npy")
        self.refused(f"{run} --input cut.npy", "cut.npy")
        self.refused(f"{run} --dtype bfloat16", "bfloat16")
        self.refused(f"{run} --device cuda", "cuda needs a GPU", CUDA_VISIBLE_DEVICES="")
        self.refused(f"{run} --device cpu --comm nccl", "nccl needs the device cuda")
        self.refused(run, "STRIDEMESH_TIMEOUT", STRIDEMESH_TIMEOUT="soon")
        self.refused(run, "STRIDEMESH_PROGRESS='loud'", STRIDEMESH_PROGRESS="loud")
        self.refused("run -n 4 --output absent/out.npy", "absent")

    def test_one_message_from_a_job_that_is_joined(self) -> None:
        finished = self.call(COMMAND, "launch", "-n", 3, COMMAND, "run", "--no-such-flag")
        self.assertEqual(finished.returncode, 2)
        self.assertEqual(finished.stderr.count("--no-such-flag"), 1)

    def test_bad_usage(self) -> None:
        self.refused("run -n 0", "-n")
        self.refused("run --device tpu", "tpu")
        self.refused("run --dtype float7", "float7")
        self.refused("run --shape 3x", "--shape.*'3x'")
        self.refused("run --shape 9999999999x9999999999", "9999999999")
        self.refused("run --input a.npy --shape 3", "excludes")
        self.refused("run --placements Q", "Q")
        self.refused("run --view '[1:2'", "column 5 .*expected ']'")
        self.refused("run --view '.rotate(1)'", "column 2 .*expected one of")
        self.refused("run --view '.narrow(0, 1)'", "narrow needs the argument length")
        self.refused("run --view '.select(0, 1, 2)'", "fewer arguments")
        self.refused("run --view '.split(2)'", "pick one")
        self.refused("run --view '.split(500)[2]'", "no piece 2 among 2")
        self.refused("plan --mesh 2", "--shape")
        self.refused("plan --model kimi-k2 --mesh 2", "--mesh")
        self.refused("plan --model kimi-k2 --tp 3", "does not divide")
        self.refused("plan --model kimi-k2 --dtype int8", "int8")
        self.refused("plan --model kimi-k3", "kimi-k3")
        self.refused("plan --shape 4 --mesh 0x2", "--mesh")
        self.refused("plan --shape 4 --mesh 2 --to-mesh 2 --to-ranks 1,1", "rank 1")
        self.refused("plan --shape 4 --mesh 2 --to-mesh 2 --to-ranks 2:5", "3 are named")
        self.refused("launch -n 2", "name the program")
        self.refused("launch -n 2 no-such-program", "no-such-program")
        self.refused("explode", "explode")


if __name__ == "__main__":
    unittest.main()
