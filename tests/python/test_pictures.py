"""draw() against where the elements really lie."""

import re
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pytest
import stridemesh as sm

SVG = "{http://www.w3.org/2000/svg}"


def blocks_of(text: str) -> Iterator[tuple[dict[int, slice], str]]:
    """Each drawn block's range in each dim that the picture names, and its label."""
    outer: dict[int, slice] = {}
    for line in text.splitlines():
        first, *cells = (cell.strip() for cell in line.split("|"))
        if not cells:
            places = re.findall(r"dim (\d+) at (\d+):(\d+)", line)
            outer = {int(dim): slice(int(begin), int(end)) for dim, begin, end in places}
        elif first.startswith("dim"):
            dims, columns = [int(dim) for dim in re.findall(r"\d+", first)], cells
        else:
            for column, label in zip(columns, cells, strict=True):
                if "..." not in (first, column):
                    spans = [slice(*map(int, s.split(":"))) for s in [first, column][-len(dims) :]]
                    yield outer | dict(zip(dims, spans, strict=True)), label


def drawn(shape: Any, mesh: tuple[int, ...], placements: str, view: Any = lambda x: x) -> Any:
    def body(ctx: sm.Context) -> Any:
        x = view(sm.empty(shape, sm.ProcessMesh(ctx, mesh), placements))
        return x.draw() if ctx.rank == 0 else None  # It would time out if it communicated.

    return sm.run_threads(int(np.prod(mesh)), body, timeout=20)[0]


@pytest.mark.parametrize(
    ("shape", "mesh", "placements", "view"),
    [
        ((7, 5), (2, 3), "S0,S1", lambda x: x),
        ((10, 12), (2, 2), "S0,S1", lambda x: x[::-1, 3::2].T),
        ((9, 4), (2, 2), "S0,R", lambda x: x[2:]),
        ((9,), (3,), "S0[4,0,5]", lambda x: x[::-2]),
        ((11, 3), (2, 2), "S0,S0", lambda x: x),
        ((9, 8), (2, 3), "S0b2,S1b1", lambda x: x[1:, ::-1]),
        ((4, 6), (2, 2), "S0,S1", lambda x: x.flatten()),
        ((6, 6), (2, 2), "S0,S1", lambda x: x.diagonal()),
        ((6, 6), (2, 2), "S0,S1", lambda x: x[4]),
        ((3, 4, 2, 5), (2, 2), "S3,S1", lambda x: x),
        ((4, 3, 5), (2, 2, 2), "S0,S1,S2", lambda x: x.flip(0)),
        ((201, 2), (3,), "S0b2", lambda x: x),
    ],
)
def test_blocks_name_the_ranks_that_have_their_elements(
    shape: Any, mesh: Any, placements: str, view: Any
) -> None:
    numbers = np.arange(np.prod(shape)).reshape(shape)

    def body(ctx: sm.Context) -> Any:
        backwards = sm.ProcessMesh(ctx, mesh, ranks=range(ctx.world_size)[::-1])
        x = view(sm.distribute(numbers, backwards, placements))
        assert x.draw().text == x.dist_attr.draw().text == sm.LayoutSpec(x.dist_attr).draw().text
        return x.draw(), x.numpy(), [] if x.local() is None else x.local().numpy().copy()

    pictures, wholes, shards = zip(*sm.run_threads(int(np.prod(mesh)), body), strict=True)
    assert len({(picture.text, picture.svg) for picture in pictures}) == 1
    covered = np.zeros(wholes[0].shape, int)
    labels = []
    for spans, label in blocks_of(pictures[0].text):
        block = tuple(spans.get(dim, slice(None)) for dim in range(covered.ndim))
        covered[block] += 1
        labels.append(label)
        for rank, shard in enumerate(shards):
            assert np.all(np.isin(wholes[0][block], shard) == (str(rank) in label.split(",")))
    assert covered.flat[-1] == covered.max() == 1
    assert covered.all() or "..." in pictures[0].text
    texts = ElementTree.fromstring(pictures[0].svg).iter(f"{SVG}text")
    assert [t.text for t in texts if t.get("font-weight") and "dim" not in t.text] == labels


def test_partial_values_and_idle_ranks_are_explained() -> None:
    assert str(drawn((4, 2), (2, 2), "P,S0")) == (
        "dim 0 \\ dim 1  | 0:2\n"
        "0:2            | 0+2\n"
        "2:4            | 1+3\n"
        "A block's value is the sum of its ranks' partial values."
    )
    assert "| max(0,1), max(2,3)\n" in drawn(4, (2, 2), "R,Pmax").text
    assert drawn(4, (2,), "S0", lambda x: x[3]).text == "ranks  | 1\nRank 0 holds nothing."
    assert drawn((0, 3), (2,), "S1").text == "The tensor has no elements."


def test_a_huge_mesh_gives_a_small_picture() -> None:
    spec = "shape 8192,8192; mesh 128,128,4; dim 0 over 0 even 8192; dim 1 over 1 even 8192"
    picture = sm.LayoutSpec(spec).draw()
    *_, (spans, label) = blocks_of(picture.text)
    assert spans == {0: slice(8128, 8192), 1: slice(8128, 8192)}
    assert label == "65532,65533,65534,65535"
    assert len(picture.text.splitlines()) < 15 and len(picture.svg) < 30_000


def test_a_notebook_shows_the_picture_and_escapes_names() -> None:
    def body(ctx: sm.Context) -> None:
        x = sm.zeros(4, sm.ProcessMesh(ctx, 2, ["<b>"]), "S0")
        page = ElementTree.fromstring(f"<div>{x._repr_html_()}</div>")
        assert [part.tag for part in page] == ["pre", f"{SVG}svg"]
        assert page[0].text == repr(x)
        assert x.draw()._repr_svg_() == x.draw().svg

    sm.run_threads(2, body)
