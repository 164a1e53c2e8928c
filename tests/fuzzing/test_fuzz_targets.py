"""The fuzz targets accept their seeds, which keeps them in step with the parsers."""

import pytest
from fuzz.targets import TARGETS


@pytest.mark.parametrize("target_name", TARGETS)
def test_target_accepts_its_seeds(target_name):
    target = TARGETS[target_name]
    for seed in target.seeds:
        target.parse_input(seed)
