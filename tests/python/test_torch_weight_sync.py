"""A trainer and engines in PyTorch, each with a process group of its own or with none."""

import functools
import gc
import sys
import traceback
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest
import stridemesh as sm
import stridemesh.torch as smt
import torch
import torch.distributed as dist
from test_torch_recorder import Engine, checkpoint, numbered
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close

from jobs import SOURCE_DIR, succeed
from torch_ranks import Wrapped, assert_holds, job, mesh_of, placements_of, spread

assert_equal = functools.partial(assert_close, rtol=0, atol=0)


def loaded(rank: int, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    engine = Engine(rank)
    engine.load_weights(weights.items())
    return engine.state_dict()


def test_an_engine_whose_memory_moves() -> None:
    weights, engine = checkpoint(), Engine(2)
    with smt.Publisher(lambda: weights) as out:
        subscriber = smt.Subscriber(out.ticket, load_weights=engine.load_weights)

        def sync() -> None:
            weights.update({name: weight + 1 for name, weight in weights.items()})
            out.publish()
            assert subscriber.pull() == out.version
            assert_equal(engine.state_dict(), loaded(2, weights), check_dtype=False)

        sync()
        engine.double()
        sync()
        engine.out = nn.Parameter(torch.zeros(4, 6))
        sync()
        storage = engine.embed.untyped_storage()
        size = storage.nbytes()
        storage.resize_(0)
        with pytest.raises(ValueError, match=r"'embed'.*freed"):
            subscriber.pull()
        storage.resize_(size).fill_(7)
        sync()

        engine.qkv.data.zero_()
        subscriber.pull(again=True)
        assert_equal(engine.state_dict(), loaded(2, weights), check_dtype=False)
        gone = weakref.ref(subscriber)
        subscriber = None
        gc.collect()
        assert gone() is None


class Noted(nn.Linear):
    def get_extra_state(self) -> Any:
        return {"recipe": "delayed"}

    def set_extra_state(self, state: Any) -> None:
        pass


def test_modules_on_both_sides_are_followed(tmp_path: Path) -> None:
    trainer, server = nn.Sequential(Noted(3, 5)), nn.Sequential(Noted(3, 5))
    with (
        smt.Publisher(trainer.state_dict, ticket=tmp_path / "ticket") as out,
        smt.Subscriber(tmp_path / "ticket", targets=server) as subscriber,
    ):
        for change in (
            lambda: None,
            server.double,
            trainer.bfloat16,
            lambda: trainer.__setitem__(0, Noted(3, 5)),
            lambda: setattr(trainer[0].weight, "data", torch.rand(3, 5).t()),
            lambda: server.load_state_dict(nn.Sequential(Noted(3, 5)).state_dict(), assign=True),
        ):
            change()
            trainer[0].weight.data.add_(1)
            out.publish()
            subscriber.pull()
            assert_equal(list(server.parameters()), list(trainer.parameters()), check_dtype=False)


def test_a_state_dict_that_computes_is_taken_each_time() -> None:
    trainer, target = nn.Linear(3, 5), {"weight": torch.zeros(5, 3)}
    trainer.register_state_dict_post_hook(
        lambda m, state, *_: state.update(weight=m.weight.data * 2)
    )
    with smt.Publisher(trainer) as out, smt.Subscriber(out.ticket, target) as subscriber:
        for _ in range(3):
            trainer.weight.data.add_(1)
            out.publish()
            subscriber.pull()
            assert_equal(target["weight"], trainer.weight.data * 2)


def test_a_state_dict_that_would_go_stale_is_refused() -> None:
    trainer, server = nn.Linear(3, 5), nn.Linear(3, 5)
    for sources in (trainer.state_dict(), {"model": trainer.state_dict(keep_vars=True)}):
        with pytest.raises(TypeError, match="sources is the result of .* pass the module"):
            smt.Publisher(sources)
    with smt.Publisher(dict(trainer.state_dict())) as out:
        for options in (
            {"targets": server.state_dict()},
            {"targets": lambda published: server.state_dict()},
            {"load_weights": print, "model": server.state_dict()},
        ):
            with pytest.raises(TypeError, match="pass the module"):
                smt.Subscriber(out.ticket, **options)
        out.publish()
        smt.Subscriber(out.ticket, server).pull()
        assert_equal(server.state_dict(), trainer.state_dict())


def test_the_programs_exception_is_the_cause() -> None:
    trainer, server, names = nn.Linear(3, 5, False), nn.Linear(3, 5, False), {"weight": "weight"}

    def rename(state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {names[name]: weight for name, weight in state.items()}

    def load(pairs: Any) -> None:
        server.weight.data.copy_(rename(dict(pairs))["weight"])

    with smt.Publisher(trainer, rename=rename) as out:
        out.publish()
        weights = smt.Subscriber(out.ticket, load_weights=load)
        names.clear()
        trainer.double()
        for call in (
            lambda: smt.Publisher(trainer, rename=rename),
            lambda: smt.Subscriber(out.ticket, load_weights=load),
            lambda: weights.pull(again=True),
            out.publish,
        ):
            with pytest.raises(RuntimeError, match="KeyError: 'weight'") as caught:
                call()
            cause = caught.value.__cause__
            assert isinstance(cause, KeyError)
            assert "rename" in [frame.name for frame in traceback.extract_tb(cause.__traceback__)]


def test_quantizing_after_a_rename() -> None:
    fused = torch.randn(12, 8, generator=torch.Generator().manual_seed(0))
    params = {
        "weight": torch.zeros(6, 8, dtype=torch.float8_e4m3fn),
        "weight_scale": torch.zeros(6, 1),
    }

    def load(weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in weights:
            params[name].copy_(weight)

    with smt.Publisher(
        {"w": fused}, rename=lambda s: {"weight": s["w"][1::2]}, quantize={"*": sm.ChannelFP8()}
    ) as out:
        out.publish()
        smt.Subscriber(out.ticket, load_weights=load).pull()
    scale = fused[1::2].abs().amax(1, keepdim=True) / 448
    assert_equal(params["weight_scale"], scale)
    assert_equal(params["weight"].float(), (fused[1::2] / scale).to(torch.float8_e4m3fn).float())


def test_bad_arguments() -> None:
    state, model = {"weight": torch.ones(5, 3)}, nn.Linear(3, 5)
    for error, text, rename in [
        (ValueError, "`mul` of rename on 'weight'", lambda s: {"w": s["weight"] * 2}),
        (ValueError, "casts 'weight'", lambda s: {"w": s["weight"].half()}),
        (ValueError, "'w' twice", lambda s: [("w", s["weight"])] * 2),
        (TypeError, "gives 'w' and a Tensor", lambda s: {"w": state["weight"]}),
        (TypeError, "not NoneType", lambda s: None),
    ]:
        with pytest.raises(error, match=text):
            smt.Publisher(state, rename=rename)
    with pytest.raises(TypeError, match="'step' is a int"):
        smt.Publisher({"step": 3})
    with smt.Publisher(state) as out:
        for error, text, options in [
            (TypeError, "load_weights= or targets=", {}),
            (TypeError, "not both", {"targets": model, "load_weights": print}),
            (TypeError, "list of patterns", {"targets": model, "keep": "bias"}),
            (TypeError, "meta", {"targets": nn.Linear(3, 5, False, device="meta")}),
            (ValueError, "no rank has a source for bias", {"targets": model}),
        ]:
            with pytest.raises(error, match=text):
                smt.Subscriber(out.ticket, **options)
        out.publish()
        assert smt.Subscriber(out.ticket, model.state_dict, keep=["b*"]).pull() == out.version
        assert model.weight.min() == 1

        def load(pairs: Any) -> None:
            model.weight.data.copy_(pairs[0][1])

        assert smt.Subscriber(out.ticket, load_weights=load, strict=False).unwritten == {"bias": 5}


class Scaled(Wrapped):
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["inner", "scale"], None


def wrapped(tensor: DTensor) -> DTensor:
    return DTensor(Wrapped(tensor._local_tensor), tensor._spec, requires_grad=False)


def copy_real_state_dicts() -> None:
    rank, mesh, w = dist.get_rank(), mesh_of("line"), numbered(w=(7, 3))["w"]
    for step in range(2):
        source = {
            "model": {"w": wrapped(spread(w + step, mesh, [Shard(0)])), "_extra_state": {"a": 1}},
            "read": -w if rank == 1 else w.to("meta"),
            "head._extra_state": None,
        }
        sharded = spread(0 * w, mesh, [Shard(1)])
        target = {"model.w": torch.zeros(7, 3), "read": wrapped(sharded)}
        smt.copy_state_dict_(target, source)
        assert_equal(target["model.w"], w + step)
        assert_holds(sharded, -w)
    for error, text, wrong in [
        (ValueError, r"source lacks \['w'\]", {"w": w.to("meta")}),
        (TypeError, "only wraps", {"w": Scaled(w)}),
        (ValueError, "two entries.*'a.b'", {"w": w, "a.b": w, "a": {"b": w}}),
    ]:
        with pytest.raises(error, match=text):
            smt.copy_state_dict_({"w": w.clone()}, wrong if rank == 2 else None)


def test_real_state_dicts() -> None:
    job().run(copy_real_state_dicts)


def from_megatron(state: dict[str, Tensor]) -> dict[str, Tensor]:
    state = {name.removeprefix("module."): tensor for name, tensor in state.items()}
    groups = state.pop("qkv").view(2, 12, 6).split([8, 2, 2], 1)
    state |= {f"{kind}1": rows.reshape(-1, 6) for kind, rows in zip("qkv", groups, strict=True)}
    state["experts"] = torch.cat([state.pop("gate"), state.pop("up")], 2).transpose(1, 2)
    return state | {f"scale{k}": scale for k, scale in enumerate(state.pop("scales"))}


@functools.cache
def groups() -> list[Any]:
    return [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]


def two_jobs(ticket: Path, placements: str, is_live: bool) -> None:
    rank, (trainers, engines) = dist.get_rank(), groups()
    shapes = {"qkv": (24, 6), "gate": (4, 6, 8), "up": (4, 6, 8), "o1": (6, 16), "embed": (10, 6)}
    whole = {f"module.{name}": w for name, w in numbered(**shapes, scales=(3,)).items()}
    if rank < 2:
        mesh = mesh_of("left")
        state = {
            name: wrapped(spread(w, mesh, placements_of(placements if w.ndim > 1 else "S0")))
            for name, w in whole.items()
        }
        with pytest.raises(ValueError, match="ranks 0 and 1 pass different values .* 'w'"):
            smt.Publisher({"w": torch.full((2,), rank)}, process_group=trainers)
        options = {"rename": from_megatron, "live": is_live, "process_group": trainers}
        with smt.Publisher(state, ticket, **options) as out:
            dist.barrier()
            for step in (1, 2):
                for tensor in state.values():
                    tensor._local_tensor.inner.add_(1)
                assert out.publish(version=step) == 0 and out.wait_for_pulls() == 0
        return
    engine = Engine(rank)

    def faulty(weights: Any) -> None:
        engine.load_weights((name, w * 2 if rank == 3 else w) for name, w in weights)

    with pytest.raises(ValueError, match=r"`mul` of load_weights .*\(on rank 1\)"):
        smt.Subscriber(ticket, load_weights=faulty, process_group=engines)
    with smt.Subscriber(ticket, load_weights=engine.load_weights, process_group=engines) as weights:
        dist.barrier()
        for step in (1, 2):
            assert weights.pull(version=step) == step
            expected = from_megatron({name: w + step for name, w in whole.items()})
            assert_equal(engine.state_dict(), loaded(rank, expected), check_dtype=False)
            if rank == 3:
                engine.double()


@pytest.mark.parametrize(("placements", "is_live"), [("S0", False), ("S1", True), ("R", False)])
def test_two_jobs(tmp_path: Path, placements: str, is_live: bool) -> None:
    job().run(two_jobs, tmp_path / "ticket", placements, is_live)


def views_of_nested_shards() -> None:
    """FSDP over tensor parallelism, on a mesh of all ranks, to an engine on the same ranks."""
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    torch.manual_seed(0)
    mesh: DeviceMesh = mesh_of("square")
    model = nn.Linear(6, 24, bias=False)
    expected = model.weight.detach().view(2, 3, 4, 6)[:, 1].clone()
    fully_shard(parallelize_module(model, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
    target = spread(0 * expected, mesh_of("line"), [Shard(2)])
    with smt.Publisher(model, rename=lambda s: {"k": s["weight"].view(2, 3, 4, 6)[:, 1]}) as out:
        with torch.no_grad():
            model(torch.ones(1, 6))  # It leaves the parameter unsharded.
        out.publish()
        with smt.Subscriber(out.ticket, {"k": target}) as weights:
            weights.pull()
    assert_holds(target, expected)


def test_views_of_nested_shards() -> None:
    job().run(views_of_nested_shards)


def test_the_example_of_three_jobs() -> None:
    example = SOURCE_DIR / "examples/weight_sync_jobs/run.py"
    *lines, _ = succeed(sys.executable, example, "--tiny", PYTHONDONTWRITEBYTECODE="1").splitlines()
    logits = torch.tensor([list(map(float, line.split()[3:])) for line in sorted(lines)]).view(
        3, 3, 4
    )
    assert_close(logits, logits[:, :1].expand(3, 3, 4), atol=2e-3, rtol=0)
    assert not torch.equal(logits[0], logits[2])
