"""The growing pause that retries, quarantine and pools share."""

from taskyard.model.back_off import BackOff


def test_pauses_grow_by_the_factor_up_to_the_limit():
    assert [BackOff(1.0, 5.0).seconds(earlier) for earlier in range(5)] == [1, 2, 4, 5, 5]
    assert [BackOff(15.0, 1800.0, factor=4).seconds(earlier) for earlier in range(5)] == [15, 60, 240, 960, 1800]


def test_any_number_of_failures_gives_the_longest_pause():
    assert BackOff(0.02, 300.0).seconds(10**9) == 300
