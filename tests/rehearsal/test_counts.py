"""The 397B's counts with the fast settings, beside those of Megatron's own GPTModel."""

import pytest

from benchmarks.gpu_counts import both_sides, jobs

pytestmark = [pytest.mark.te, pytest.mark.fla]
MICROBATCHES = 8


def test_a_decoder_rank_has_no_more_of_anything():
    ours, stock = both_sides(*jobs(MICROBATCHES)["decoder"])
    assert ours["flops"] == pytest.approx(stock["flops"], rel=1e-3)
    for count in ("launches", "host_waits", "bytes_moved", "peak_bytes"):
        assert ours[count] <= stock[count], count
    assert ours["planned_bytes"] == pytest.approx(ours["peak_bytes"], rel=0.05)


def test_the_mtp_only_rank_moves_at_most_60_gb_a_micro_batch_and_half_as_much():
    ours, stock = both_sides(*jobs(MICROBATCHES)["mL"])
    assert ours["flops"] == pytest.approx(stock["flops"], rel=1e-3)
    assert ours["bytes_moved"] <= min(60e9 * MICROBATCHES, stock["bytes_moved"] / 2)
