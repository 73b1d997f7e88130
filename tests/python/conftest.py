"""Seeded examples, so that every run and every rank of a job draws the same."""

import os

from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("STRIDEMESH_EXAMPLES", 120)),
    suppress_health_check=list(HealthCheck),
    # Ranks that fail in different ways would shrink to different examples.
    phases=[Phase.generate] + ([] if "OMPI_COMM_WORLD_RANK" in os.environ else [Phase.shrink]),
    report_multiple_bugs=False,
)
settings.load_profile("seeded")
