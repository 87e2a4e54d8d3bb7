"""Marks that run a test once for each engine, by way of its `rig`."""

import pytest

from tests.harness.workers import ENGINES

# In a cluster that is mixed, the balancers take turns at being native.
MIXES = [*ENGINES, "mixed"] if len(ENGINES) > 1 else [*ENGINES]

each_engine = pytest.mark.parametrize("rig_engine", ENGINES)
each_mix = pytest.mark.parametrize("rig_engine", MIXES)
# For a slow one, which runs only on a mixed cluster, or on what `--engine` names.
mixed = pytest.mark.mixed
