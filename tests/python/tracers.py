"""`torch.jit.trace`, for the versions of torch that have it."""

import pytest
import torch


def jit_trace(*arguments, **keywords):
    if not hasattr(torch.jit, "trace"):
        pytest.skip(f"torch {torch.__version__} has no torch.jit.trace")
    return torch.jit.trace(*arguments, **keywords)
