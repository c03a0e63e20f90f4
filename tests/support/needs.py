"""Tests that need more than the `dev` extra skip without it, except in CI, where that is a failure."""

import importlib.util
import os

import pytest


def require(present, advice):
    if present:
        return
    if os.environ.get("SHARDSWEEP_NO_SKIPS"):
        pytest.fail(advice)
    pytest.skip(advice)


def require_gpu_compiler():
    require(importlib.util.find_spec("jax_cuda13_plugin"), 'needs the GPU compiler: pip install -e ".[plan]"')
