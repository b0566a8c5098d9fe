"""The simulation, against Megatron's schedules on real ranks and against figures worked out by hand."""

import random

import pytest

from harness.device import MEGATRON
from harness.ranks import on_ranks
from harness.scenarios import merged, parallel, start_trainer
from mcore_qwen35.layout.schedule import choose_group_size
from mcore_qwen35.planner.simulation import P2PCall, Pass, Schedule, Simulation


def _what_megatron_does(document):
    """Passes as (stage, micro-batch, backward), and P2P calls as (the transfers' directions, whether it blocks)."""
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

    trainer, data = start_trainer(document)
    log, microbatches = [], []

    def after_forward(stage, _, arguments, output):
        number = next(index for index, inputs in enumerate(microbatches) if inputs is arguments["microbatch"])
        log.append((stage.plan.index, number, False))
        output.register_hook(lambda _: log.append((stage.plan.index, number, True)))

    def communicate(self, *, wait_on_reqs=True, **arguments):
        names = {name for name, value in arguments.items() if value is not None and value is not False}
        if names := names - {"tensor_shape"}:
            log.append(({name.removeprefix("tensor_") for name in names}, wait_on_reqs))
        return megatrons(self, wait_on_reqs=wait_on_reqs, **arguments)

    def inputs(*arguments, **options):
        microbatches.extend(usual_inputs(*arguments, **options))
        return microbatches

    megatrons, P2PCommunicator._communicate = P2PCommunicator._communicate, communicate
    usual_inputs, trainer.pipeline.inputs = trainer.pipeline.inputs, inputs
    for stage in trainer.stages:
        stage.register_forward_hook(after_forward, with_kwargs=True)
    trainer.step(data.train)
    return log


def as_logged(schedule, rank):
    names = {
        (True, False): "send_next",
        (True, True): "send_prev",
        (False, False): "recv_prev",
        (False, True): "recv_next",
    }
    return [
        ({names[made.stage % schedule.pp == rank, made.backward] for made in step.posts}, step.posts == step.waits)
        if isinstance(step, P2PCall)
        else step
        for step in schedule.program(rank)
        if isinstance(step, Pass) or step.posts
    ]


@pytest.mark.parametrize(
    ("layout", "schedule"),
    [
        ("Ettttm|L", Schedule(2, 1, 1, 2, False)),
        ("Et|t|tt|mL", Schedule(4, 1, 2, 4, False)),
        pytest.param("Ett|tt|mL", Schedule(3, 1, 5, 3, False), marks=pytest.mark.versions),
        ("Ett|tt|m|L", Schedule(2, 2, 2, 2, False)),
        ("Et|t|t|t|m|L", Schedule(2, 3, 5, 3, True)),
        pytest.param("Et|t|t|t|m|L", Schedule(3, 2, 7, 4, False), marks=pytest.mark.versions),
        pytest.param("Et|t|t|t|m|L", Schedule(3, 2, 6, 3, True), marks=pytest.mark.versions),
    ],
    ids=str,
)
def test_passes_and_transfers_are_in_the_order_that_megatron_runs(base, layout, schedule):
    options = {
        "train": {"global_batch_size": schedule.microbatches},
        "megatron": {"overlap_p2p_comm": schedule.overlap},
    }
    logs = on_ranks(schedule.pp, _what_megatron_does, merged(base(moe=False), parallel(layout, schedule.pp), options))
    assert logs == [as_logged(schedule, rank) for rank in range(schedule.pp)]


def _paired_passes(document):
    from mcore_qwen35.pipeline.schedule_plan import SchedulePlan

    trainer, data = start_trainer(document)
    log, run = [], SchedulePlan.run

    def note(forward, backward, *others, **named):
        for plan, is_backward in ((forward, False), (backward, True)):
            if plan:
                stage = plan.chunk.plan.index
                log.append((stage, sum(each[::2] == (stage, is_backward) for each in log), is_backward))
        return run(forward, backward, *others, **named)

    SchedulePlan.run = staticmethod(note)
    trainer.step(data.train)
    return log


@pytest.mark.versions
@pytest.mark.skipif(MEGATRON < (0, 19), reason="older releases overlap only their GPTModel")
def test_under_the_experts_overlap_passes_are_in_the_order_that_megatron_runs(base):
    options = {"train": {"global_batch_size": 12}, "megatron": {"overlap_moe_expert_parallel_comm": True}}
    logs = on_ranks(4, _paired_passes, merged(base(), parallel("Ett|tt|m|L", 2, ep=2), options))
    assert logs[::2] == [list(Schedule(2, 2, 6, 2, False, paired=True).passes(rank)) for rank in range(2)]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("pp", "vp", "microbatches"), [(1, 1, 3), (4, 1, 2), (4, 1, 9), (4, 2, 8), (3, 4, 9)])
def test_equal_stages_leave_the_bubble_of_megatrons_paper(pp, vp, microbatches, overlap):
    """Narayanan et al. 2021: (PP - 1) / VP of a micro-batch's time on a rank."""
    simulation = Simulation(Schedule(pp, vp, microbatches, pp, overlap))
    assert simulation.seconds([1, 2, 0, 0] * pp * vp) == 3 * (vp * microbatches + pp - 1)


def test_a_blocking_transfer_waits_for_its_receiver():
    """Rank 1 runs 1-5 after a transfer of 0.5; its gradient and the next input then cross together."""
    spans = Simulation(Schedule(2, 1, 2, 2, False)).spans([1, 1, 0.5, 0, 2, 2, 0, 0.25])
    assert {tuple(span.of): (span.start, span.end) for span in spans} == {
        (0, 0, False): (0, 1),
        (0, 1, False): (1.5, 2.5),
        (1, 0, False): (1.5, 3.5),
        (1, 0, True): (3.5, 5.5),
        (0, 0, True): (6, 7),
        (1, 1, False): (6, 8),
        (1, 1, True): (8, 10),
        (0, 1, True): (10.25, 11.25),
    }


def test_in_any_schedule_no_pass_overlaps_its_ranks_others_or_begins_before_its_input_arrives():
    generator = random.Random(0)
    for _ in range(60):
        pp, vp = generator.randint(2, 5), generator.randint(1, 3)
        microbatches = generator.randint(pp if vp > 1 else 1, 13)
        schedule = Schedule(pp, vp, microbatches, choose_group_size(microbatches, pp), generator.random() < 0.5)
        durations, other = ([generator.random() for _ in range(4 * pp * vp)] for _ in range(2))
        simulation = Simulation(schedule)
        spans = {span.of: span for span in simulation.spans(durations)}
        assert len(spans) == 2 * pp * vp * microbatches
        for (stage, number, backward), span in spans.items():
            if before := spans.get((stage + (1 if backward else -1), number, backward)):
                assert span.start >= before.end + durations[4 * before.of.stage + 2 + backward] - 1e-9
        for rank in range(pp):
            times = [time for each in schedule.passes(rank) for time in spans[each][1:]]
            assert times == sorted(times)
        chain = simulation.critical_path(durations)
        assert chain @ durations == pytest.approx(simulation.seconds(durations))
        assert chain @ other <= simulation.seconds(other) + 1e-9
