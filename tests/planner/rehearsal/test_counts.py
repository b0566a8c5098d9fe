"""The 397B's counts with the fast settings, beside those of Megatron's own GPTModel."""

import pytest

from harness.jobs_397b import both_sides, jobs

pytestmark = [pytest.mark.te, pytest.mark.fla]
MICROBATCHES = 8


def test_a_decoder_rank_has_no_more_launches_bytes_or_memory_than_the_fused_rival_and_no_more_waits_in_a_micro_batch():
    ours, stock = both_sides(*jobs(MICROBATCHES)["decoder"])
    assert ours["flops"] == pytest.approx(stock["flops"], rel=1e-3)
    for count in ("launches", "bytes_moved", "peak_bytes"):
        assert ours[count] <= stock[count], count
    # In a first step we read its token counts, its losses and its gradient norm. The baseline's loop reports nothing.
    assert ours["host_waits"] == stock["host_waits"] + 3
    assert ours["planned_bytes"] == pytest.approx(ours["peak_bytes"], rel=0.05)


def test_the_mtp_only_rank_moves_at_most_60_gb_a_micro_batch_and_half_as_much():
    ours, stock = both_sides(*jobs(MICROBATCHES)["mL"])
    # The expected acceptance projects one token in 129 four times, on half of the vocabulary.
    meter = MICROBATCHES * 4096 / 129 * 4 * 2 * 4096 * 248320 / 2
    assert ours["flops"] == pytest.approx(stock["flops"] + meter, rel=1e-3)
    assert ours["bytes_moved"] <= min(60e9 * MICROBATCHES, stock["bytes_moved"] / 2)
