import pytest

import drod


@pytest.mark.parametrize("method", [{"method.geometry": "depth"}, {"method.scheme": "scalefl"}])
def test_tiers_that_stop_early_meet_limits_on_their_size(method):
    limits = {"fleet.limits": ["1", "500kB", "200kB"]}
    _, middle, small = drod.plan("demo", overrides=limits | method)
    assert 100e3 < small.file_bytes <= 200e3 < middle.file_bytes <= 500e3


def test_tiers_come_just_under_limits_on_the_memory_of_their_process():
    limits = {"data.source": "digits", "fleet.limits": ["1", "520MB memory", "0.5 GB of RAM"]}
    _, middle, small = drod.plan("laptop", overrides=limits)
    assert 495e6 < small.process_bytes <= 500e6 < 510e6 < middle.process_bytes <= 520e6
    with pytest.raises(drod.DrodError, match="before it has a model"):
        drod.plan("laptop", overrides=limits | {"fleet.limits": ["1", "1GB memory", "250MB memory"]})
