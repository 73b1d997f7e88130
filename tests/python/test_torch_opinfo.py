"""A seeded part of PyTorch's OpInfo samples. `tests/slow.sh opinfo` runs them all."""

import opinfo


def test_samples_dense_and_sharded_along_each_dim():
    report = opinfo.run_sharded(opinfo.OPS, most=3)
    assert not report.wrong, "\n".join(report.wrong)
    assert len(report.names) >= 250
    assert report.refused.total() < report.passed / 20


def test_samples_in_other_dtypes():
    report = opinfo.run_other_dtypes(opinfo.OPS, most=1)
    assert not report.wrong, "\n".join(report.wrong)
    assert report.passed > 700
