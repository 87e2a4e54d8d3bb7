"""Marks that run a test once for each engine, by way of its `rig`."""

import pytest

from tests.harness.workers import ENGINES

each_engine = pytest.mark.parametrize("rig_engine", ENGINES)
# For a test of a cluster, whose balancers then also take turns at being native.
each_mix = pytest.mark.parametrize("rig_engine", [*ENGINES, *["mixed"] * (len(ENGINES) > 1)])
