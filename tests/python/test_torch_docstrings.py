"""The reference of stridemesh.torch is complete, and its examples print what they show."""

import pytest
import stridemesh as sm
import stridemesh.torch as smt
import torch
from torch.distributed.tensor import Shard, distribute_tensor

from docstrings import example_in, faults_in, public_objects, run_example, text_of
from torch_ranks import job, mesh_of

OBJECTS = public_objects(smt)


def test_every_name_has_a_sentence_its_arguments_and_an_example():
    assert {*smt.__all__, "Subscriber.pull"} <= OBJECTS.keys()
    assert [f"{name} {fault}" for name, own in OBJECTS.items() for fault in faults_in(own)] == []


def run_on_this_rank(text, folder):
    names = {"sm": sm, "smt": smt, "torch": torch, "mesh": mesh_of("line")}
    names |= {"Shard": Shard, "distribute_tensor": distribute_tensor}
    with example_in(folder):
        run_example(text, names, compares=torch.distributed.get_rank() == 0)


@pytest.mark.parametrize("name", [name for name, own in OBJECTS.items() if ">>>" in text_of(own)])
def test_example(name, tmp_path):
    job().run(run_on_this_rank, text_of(OBJECTS[name]), tmp_path)
