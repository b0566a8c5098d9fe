"""The search, against trying every layout."""

import itertools
import random
from dataclasses import replace

import pytest

from harness.plans import ON_H100, weightless
from harness.scenarios import make_run, parallel
from harness.tiny import ATTENTION, GDN
from mcore_qwen35 import Layout, UserError
from mcore_qwen35.planner.costs.parts import Cost, Rates
from mcore_qwen35.planner.plan import make_plan
from mcore_qwen35.planner.planner import Planner, is_bare
from mcore_qwen35.planner.simulation import Simulation


def every_layout(layers, pp, vp, mtp):
    """Every way to put the bars that `Layout.parse` accepts."""
    letters = "E" + "t" * layers + "m" * mtp + "L"
    for bars in itertools.combinations_with_replacement(range(1, len(letters)), pp * vp - 1):
        try:
            yield Layout.parse("|".join(letters[a:b] for a, b in itertools.pairwise((0, *bars, None))), pp)
        except UserError:
            continue


def random_costs(run, generator):
    costs = ON_H100(run)
    parts = {
        part: Cost(*(generator.uniform(0.1, most) for most in (scale, 2 * scale, 2e5, 2e5)))
        for part in costs.parts
        for scale in [generator.choice([1, 1, 6])]
    }
    rates = Rates(*(generator.uniform(0, most) for most in (0.5 / costs.work.state_bytes, 1e-5, 0, 0, 1e-4)))
    return replace(costs, parts=parts, rates=rates, on_gpu=generator.random() < 0.5)


@pytest.mark.parametrize("seed", range(16))
def test_search_equals_brute_force(tmp_path, seed):
    generator, pp, mtp = random.Random(seed), 2 + seed % 3, seed % 5 != 4
    kinds = generator.choices([GDN, ATTENTION], k=generator.randint(3, 4))
    run = make_run(
        weightless(tmp_path, layers=kinds, tied=seed % 2 == 0),
        parallel(pp=pp),
        {"mtp": {"loss_stage": "auto", "num_steps": mtp * generator.randint(1, 2)}},
        {"train": {"global_batch_size": generator.randint(2, 9), "trainable": "mtp" if seed % 5 == 3 else "all"}},
        {"megatron": {"recompute_granularity": "full"} if seed % 4 == 1 else {}},
    )
    costs = random_costs(run, generator)
    planner = Planner(run, costs)
    layouts = [layout for vp in planner.vps() for layout in every_layout(len(kinds), pp, vp, mtp)]
    tried = [planner.predict(layout, stage) for layout in layouts for stage in ("last", "mtp")]
    sizes = sorted(each.memory_bytes for each in tried)
    for limit in (sizes[-1], sizes[len(sizes) // 10], sizes[0]):
        limited = Planner(run.varied({"cluster.memory_limit_gib": (limit + 1) / 2**30}), costs)
        plan, fitting = make_plan(limited, ON_H100), [each for each in tried if each.memory_bytes <= limit]
        assert plan.best.memory_bytes <= limit
        assert plan.best.step_seconds == pytest.approx(min(each.step_seconds for each in fitting), rel=1e-8)
        assert is_bare(plan.other_kind.placement) != is_bare(plan.best.placement)
    nearest = Planner(run.varied({"cluster.memory_limit_gib": 1e-6}), costs).search(planner.vps(), ("last", "mtp"))
    assert nearest.memory_bytes == pytest.approx(sizes[0], rel=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_search_that_moves_layers_comes_within_a_hundredth_of_the_exact_one(tmp_path, monkeypatch, seed):
    run = make_run(weightless(tmp_path, layers=(GDN, GDN, GDN, ATTENTION) * 6), parallel(pp=4))
    costs = random_costs(run, random.Random(seed))
    exact = Planner(run, costs).search([1], ["last", "mtp"])
    monkeypatch.setattr("mcore_qwen35.planner.search._FEW", 0)
    assert 1 - 1e-8 < Planner(run, costs).search([1], ["last", "mtp"]).step_seconds / exact.step_seconds < 1.01


@pytest.mark.parametrize("layout", ["Et*13|t*13|t*14|mL", "Et*5|t*5|t*6|t*8|t*8|t*8|m|L", "Et*3|(t*3|)*9t*10m|L"])
@pytest.mark.parametrize("microbatches", [256, 203])
def test_a_long_step_is_extrapolated_to_within_a_hundredth_of_its_whole_simulation(layout, microbatches):
    options = {"model": {"path": "qwen3.5-35b-a3b"}, "train": {"global_batch_size": microbatches}}
    run = make_run(options, parallel(layout, 4))
    costs = ON_H100(run)
    predicted = Planner(run, replace(costs, rates=Rates(costs.rates.send, 0, 0, 0, 0))).predict(
        run.placement.layout, "mtp"
    )
    whole = Simulation(predicted.schedule).seconds([seconds for stage in predicted.stages for seconds in stage[:4]])
    assert predicted.step_seconds == pytest.approx(whole, rel=0.01)
