"""Importing this refuses a PyTorch that is too old, before anything fails less clearly."""

import torch

TORCH_VERSION = tuple(map(int, torch.__version__.split(".")[:2]))

if TORCH_VERSION < (2, 10):
    raise ImportError(
        f"stridemesh.torch needs PyTorch 2.10 or later, but this is {torch.__version__}"
    )
