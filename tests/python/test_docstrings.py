"""The API reference is complete, and its examples print what they show."""

import numpy as np
import pytest
import stridemesh as sm

from docstrings import example_in, faults_in, public_objects, run_example, text_of

OBJECTS = public_objects(sm)
# A method has the text of its function.
NAMES_BY_TEXT = {text_of(value): name for name, value in OBJECTS.items()}


def test_every_name_has_a_sentence_its_arguments_and_an_example():
    assert {"add", "DistTensor.add_", "Shard.dim", "CommError", "custom_op"} <= OBJECTS.keys()
    faults = [f"{name} {fault}" for name, value in OBJECTS.items() for fault in faults_in(value)]
    # custom_op() makes a CustomOp, so its constructor is private.
    assert [fault for fault in faults if not fault.startswith("CustomOp does not describe")] == []


def test_every_op_says_what_it_returns_aliases_and_communicates():
    for op in sm.builtin_ops():
        text = getattr(sm, op.name.partition(".")[0]).__doc__
        for section in ("Returns", "Aliases", "Communicates"):
            assert f"\n{section}:\n" in text, f"{op.name} lacks {section}"


def test_ops_alias_and_communicate_as_they_say():
    def check(ctx):
        mesh = sm.ProcessMesh(ctx, (2,))
        for op, text, (x, *rest) in calls:
            if "Aliases:\n    Nothing" in text or "is a view of `x`." in text:
                result = op(x, *rest)
                array = (result[0] if isinstance(result, tuple) else result).numpy()
                assert np.shares_memory(array, x.numpy()) == ("is a view of `x`." in text), op
            for dim in range(x.ndim) if "Communicates:\n    Nothing.\n" in text else ():
                sharded = sm.distribute(x, mesh, [sm.Shard(dim)])
                with sm.no_communication(ctx):
                    op(sharded, *rest)

    calls = [
        (op, getattr(sm, op.name.partition(".")[0]).__doc__, arguments)
        for op in sm.builtin_ops()
        for arguments in op.samples()
        if isinstance(arguments[0], sm.DenseTensor)
    ]
    sm.run_threads(2, check, timeout=60)


@pytest.mark.parametrize(
    "text", [pytest.param(text, id=name) for text, name in NAMES_BY_TEXT.items() if ">>>" in text]
)
def test_example(text, tmp_path):
    def run_on(ctx):
        names = {"np": np, "sm": sm, "ctx": ctx, "mesh": sm.ProcessMesh(ctx, (2,))}
        run_example(text, names, compares=ctx.rank == 0)

    with example_in(tmp_path):
        if "On two ranks" in text:
            sm.run_threads(2, run_on, timeout=60)
        else:
            run_example(text, {"np": np, "sm": sm})
