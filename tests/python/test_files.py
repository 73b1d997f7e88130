"""What only Python's loads and saves have: plain arrays beside DistTensors, and SkippedKeys."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import stridemesh as sm

from jobs import on_ranks


def test_plain_tensors_that_differ_by_rank_are_not_saved(tmp_path: Path) -> None:
    path, state = tmp_path / "x.safetensors", np.arange(12, dtype=np.uint8).reshape(3, 4)

    def body(ctx: sm.Context) -> None:
        everyone, some = sm.ProcessMesh(ctx, 3), sm.ProcessMesh(ctx, 2, ranks=[1, 0])
        for mesh in (some, everyone):
            weight = sm.ones((4,), mesh, "S0")
            # The values count, not their order in memory.
            sm.save(path, {"w": weight, "rng": np.asfortranarray(state) if ctx.rank else state})
            own = state.copy()
            own[-1, -1] += ctx.rank == 2
            for plain in (own, sm.from_dlpack(own), own.tolist(), ctx.rank // 2):
                with pytest.raises(ValueError, match=r"\[save\] 'rng' .* and 2 differ"):
                    sm.save(path, {"w": weight, "epoch": 3, "rng": plain})
            assert np.array_equal(safetensors.numpy.load_file(path)["rng"], state)
        sm.save(path, {"w": weight, "rng": sm.from_local(own[None], everyone, "S0")})

    on_ranks(3, body)
    assert safetensors.numpy.load_file(path)["rng"][:, -1, -1].tolist() == [11, 11, 12]


def test_load_into_says_what_it_skipped(tmp_path: Path) -> None:
    path = tmp_path / "x.safetensors"
    safetensors.numpy.save_file({"body": np.ones(2), "old_head": np.ones(2)}, path)
    targets = {"body": np.zeros(2), "head": np.zeros(2)}
    with pytest.raises(ValueError, match="has no tensor 'head'"):
        sm.load_into(path, targets)
    skipped = sm.load_into(path, targets, strict=False)
    assert (skipped.missing_keys, skipped.unexpected_keys) == (["head"], ["old_head"])
    assert list(skipped) == [["head"], ["old_head"]]
    assert repr(skipped) == "SkippedKeys(missing_keys=['head'], unexpected_keys=['old_head'])"
    assert (targets["body"].tolist(), targets["head"].tolist()) == ([1, 1], [0, 0])
