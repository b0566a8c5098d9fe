"""The shipped constants, against the steps that they were fitted on. `benchmarks.published_steps` holds each out."""

import statistics

import pytest

from harness.published_runs import PAIRS, RUNS


def test_the_median_error_is_under_a_tenth():
    assert statistics.median(abs(run.predicted() / run.measured - 1) for run in RUNS) < 0.1


@pytest.mark.parametrize("name", PAIRS)
def test_a_setting_gains_where_it_gained_and_loses_where_it_lost(name):
    without, with_it = PAIRS[name]
    assert (with_it.predicted() > without.predicted()) == (with_it.measured > without.measured)
