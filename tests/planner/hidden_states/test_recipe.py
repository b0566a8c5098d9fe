"""configs/397b-head.yaml: its price, and its two rehearsals."""

import json
import re
from pathlib import Path

import pytest
import yaml

from harness.commands import command
from harness.stores import HEAD, stored

RECIPE = yaml.safe_load((Path(__file__).parents[3] / "configs" / "397b-head.yaml").read_text())


def test_plan_prices_the_disk_the_capture_and_an_epoch():
    found = json.loads(command("plan", RECIPE, arguments=["--json", "--tokens", "2e9"]).succeeded().out)
    store = found["hidden_states"]
    assert found["fits"] and found["layout"] == "mL"
    assert store["store_bytes"] == 2e9 * 4096 * 2
    assert store["epoch_hours"] == pytest.approx(2e9 / (64 * 4096) * found["step_seconds"] / 3600)
    # The trunk's 15 billion active weights take two FLOPs a token each, and 8 H100s can't pass 989 TFLOPS each.
    assert store["capture_hours"] > 2e9 * 2 * 15e9 / (8 * 989e12) / 3600
    assert store["capture_hours_reading"] < store["capture_hours"]


def test_plan_refuses_the_options_that_it_cannot_honour():
    command("plan", RECIPE, arguments=["--fewest-gpus"]).assert_refused("--fewest-gpus is not supported")
    online = {"data": {"hidden_states": None}}
    command("plan", RECIPE, online, arguments=["--tokens", "5"]).assert_refused("Set data.hidden_states")


def test_a_capture_that_does_not_fit_fails_its_rehearsal(base):
    # The states of this wave alone take 2 ** 16 * 32 * 4 bytes, which is the limit.
    limit = {"cluster": {"memory_limit_gib": 2**-7}}
    result = command("capture", base(), limit, arguments=["--rehearse", "--wave-tokens", 2**16])
    result.assert_refused("doesn't fit", "65,536 tokens take 8.0 MiB")


def test_a_run_that_does_not_fit_is_offered_other_settings(base):
    limit = {"cluster": {"memory_limit_gib": 1e-4}}
    result = command("check", base(), HEAD, stored("absent"), limit, arguments=["--rehearse"])
    result.assert_refused("The job doesn't fit")


def test_the_397b_passes_through_one_h100():
    result = command("capture", RECIPE, arguments=["--rehearse"], timeout=900).succeeded()
    two_layers = 2 * 512 * 3 * 4096 * 1024 * 2 / 2**30  # their routed experts alone
    peak, wave = map(float, re.search(r"peaks at ([\d.]+) GiB.* take ([\d.]+) GiB", result.out).groups())
    assert two_layers + wave < peak < 0.9 * 79


def test_the_397bs_head_trains_on_one_node_within_5_percent_of_its_plan():
    result = command("check", RECIPE, arguments=["--rehearse", "--json"], timeout=900).succeeded()
    (rank,) = json.loads(result.out)["ranks"]
    assert rank["peak_bytes"] == pytest.approx(rank["planned_bytes"], rel=0.05)
