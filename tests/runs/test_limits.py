import pytest

import drod


@pytest.mark.parametrize("method", [{"method.geometry": "depth"}, {"method.scheme": "scalefl"}])
def test_tiers_that_stop_early_meet_limits_on_their_size(method):
    limits = {"fleet.limits": ["1", "500kB", "200kB"]}
    _, middle, small = drod.plan("demo", overrides=limits | method)
    assert 100e3 < small.file_bytes <= 200e3 < middle.file_bytes <= 500e3
