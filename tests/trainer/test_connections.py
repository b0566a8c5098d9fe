"""Which collectives a run makes, and when. The virtual GPU sees each one."""

import functools
import json
import os

import pytest

from harness.commands import command, into
from harness.device import hide
from harness.scenarios import merged, parallel
from harness.tiny import ATTENTION

pytestmark = pytest.mark.gpu
SHORT = {"data": {"valid": None}, "train": {"train_iters": 2, "global_batch_size": 2}}


def record_collectives(folder):
    """Writes down each collective as [operator, group, peer], with marks for the phases."""
    from mcore_qwen35.planner.virtual_gpu import nccl
    from mcore_qwen35.planner.virtual_gpu.stand_ins import deep_ep
    from mcore_qwen35.trainer import startup
    from mcore_qwen35.trainer.step import trainer

    def record(*event):
        with (folder / os.environ["RANK"]).open("a") as log:
            log.write(json.dumps(event) + "\n")

    def announcing(owner, name):
        function = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: record(name) or function(*args, **kwargs))

    def recording(name, args):
        group = nccl.group_in(args)
        if group.size() > 1:
            backend = "nccl" if nccl._is_nccl(group) else "gloo"
            record(name, f"{backend} {group.group_desc}", args[2] if name in ("send", "recv_") else None)
        check_collective(name, args)

    hide("fla")
    check_collective = nccl.check_collective
    nccl.check_collective = recording
    for owner, name in ((startup, "connect_ranks"), (startup, "warm_up"), (trainer.Trainer, "step")):
        announcing(owner, name)
    for name in ("dispatch", "combine"):
        announcing(deep_ep.Buffer, name)


def events_of_ranks(folder, *documents):
    command(
        "train", *documents, into(folder / "run"), prepare=functools.partial(record_collectives, folder)
    ).succeeded()
    return [list(map(json.loads, log.read_text().splitlines())) for log in sorted(folder.glob("[0-9]"))]


def links(events):
    """NCCL connects a group, and within one each direction to a peer."""
    collectives = [event for event in events if len(event) == 3 and event[1].startswith("nccl")]
    return {(group, peer, name if peer is not None else None) for name, group, peer in collectives}


@pytest.mark.parametrize(
    "changes",
    [
        parallel("Et|t|m|L", pp=2, world=4)
        | {"ddp": {"overlap_param_gather": True}, "train": {"global_batch_size": 4}},
        parallel("Ett|mL", ep=2),
    ],
    ids=["interleaved, DP2", "EP2"],
)
def test_a_step_opens_no_connection_and_none_is_opened_for_nothing(base, tmp_path, changes):
    for events in events_of_ranks(tmp_path, base(layers=(ATTENTION, ATTENTION)), SHORT, changes):
        first_step = events.index(["step"])
        second_step = events.index(["step"], first_step + 1)
        step = events[first_step:second_step]
        assert links(step) <= links(events[:first_step])
        assert links(events[events.index(["connect_ranks"]) : events.index(["warm_up"])]) <= links(step)
        # The first token counts don't queue behind the weights' gather. Later ones, and stopping, need no all-reduce.
        assert events[first_step + 1][0] == "allreduce_" and events[second_step + 1][0] != "allreduce_"
        assert not [event for event in step if event[0] == "allreduce_" and event[1].startswith("gloo")]


@pytest.mark.versions
def test_while_kernels_compile_no_rank_enters_deep_ep_before_its_peers_are_there(base, tmp_path):
    flex = {"model": {"backend": "auto", "dtype": "bfloat16"}, "megatron": {"moe_token_dispatcher_type": "flex"}}
    document = merged(base(layers=(ATTENTION,)), SHORT, flex, parallel(ep=2))
    for events in events_of_ranks(tmp_path, document):
        names = [event[0] for event in events if event[0] in ("warm_up", "step", "barrier", "dispatch", "combine")]
        warm_up, steps = names[names.index("warm_up") : names.index("step")], names[names.index("step") :]
        before_each = [warm_up[at - 1] for at, name in enumerate(warm_up) if name in ("dispatch", "combine")]
        # Two micro-batches, two layers with the head's, two passes, and a dispatch and a combine in each.
        assert before_each == ["barrier"] * 16
        assert "barrier" not in steps[: steps.index("step", 1)]
