"""The interval that a client states, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from drod.fleet.flower import heartbeat as module
from drod.fleet.flower.heartbeat import Heartbeat, says_transferring


@pytest.fixture
def after(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(module, "time", clock)

    def interval_after(seconds, heartbeat):
        clock.now += seconds
        return heartbeat.interval()

    return interval_after


def test_it_slows_while_nothing_passes_and_allows_for_a_poor_link_for_ten_minutes(after):
    heartbeat = Heartbeat(print, longest=120)
    assert [after(seconds, heartbeat) for seconds in (0, 80, 320, 10_000)] == [10, 10, 50, 120]
    heartbeat.note_activity(in_transfer=False)
    assert after(0, heartbeat) == 10
    heartbeat.note_poor_link()
    assert [after(seconds, heartbeat) for seconds in (599, 1)] == [90, 75]


def test_a_transfer_counts_as_progress_until_it_ends_or_stands_still_for_three_minutes(after):
    heartbeat = Heartbeat(print, longest=120)
    heartbeat.note_activity(in_transfer=True)
    assert [says_transferring(after(seconds, heartbeat)) for seconds in (0, 179, 1)] == [True, True, False]
    heartbeat.note_activity(in_transfer=False)
    assert after(0, heartbeat) == 90
