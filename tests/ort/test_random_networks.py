"""A short run of `tools/stress_models.py`."""

import pytest

from random_networks import FIRST_MODERN_SEED
from stress_models import try_network

pytestmark = pytest.mark.usefixtures("catalogue_kernels_only")
FEATURES = {"odd channels", "gate", "broadcast", "stale shapes", "If", "function", "float16", "int8"}
FEATURES |= {"1-D convolution", "2-D convolution", "3-D convolution", "smooth activation"}
SEEDS = (*range(80), *range(FIRST_MODERN_SEED, FIRST_MODERN_SEED + 120))
ONCE_WRONG = (76, 210, 212, 810, 1048, 1384, 1759, 3214, 11439, 11930, 12760, 22759, 30834, 101388, 101647, 101920)


def test_random_networks_give_stocks_values_and_metadata_every_way():
    outcomes = {seed: try_network(seed) for seed in SEEDS}
    assert {seed: each.faults for seed, each in outcomes.items() if each.faults} == {}
    assert [message for each in outcomes.values() for message in each.fallbacks] == []
    assert set().union(*(each.features for each in outcomes.values())) >= FEATURES
    assert sum(each.reasons.count("runs on our kernel") for each in outcomes.values()) > 300


@pytest.mark.parametrize("seed", ONCE_WRONG)
def test_networks_that_meet_faults_of_onnx_runtime(seed):
    assert try_network(seed).faults == []
