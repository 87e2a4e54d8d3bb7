import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_passes_its_seeds_whole_and_cut_in_half(name):
    target, seeds = TARGETS[name]
    assert seeds
    for seed in seeds:
        target(seed)
        target(seed[: len(seed) // 2])
