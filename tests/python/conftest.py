"""Seeded examples, so that every run and every rank of a job draws the same."""

import importlib.util
import os

import pytest
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("STRIDEMESH_EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
    # Ranks that fail in different ways would shrink to different examples.
    phases=[Phase.generate]
    + ([] if "PMIX_RANK" in os.environ or "PMI_RANK" in os.environ else [Phase.shrink]),
    report_multiple_bugs=False,
)
settings.load_profile("seeded")


def pytest_make_collect_report(collector: pytest.Collector) -> pytest.CollectReport | None:
    """Skips the files that need PyTorch where it is absent, unless STRIDEMESH_TORCH is ON."""
    may_skip = collector.name.startswith("test_torch_") and os.getenv("STRIDEMESH_TORCH") != "ON"
    if not may_skip or importlib.util.find_spec("torch"):
        return None
    reason = (str(collector.path), 1, "PyTorch is not installed")
    return pytest.CollectReport(collector.nodeid, "skipped", reason, [])
