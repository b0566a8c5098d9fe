"""A student, a reference and a teacher share one process, and so Megatron's one embedding group."""

import pytest

from mcore_qwen35 import UserError
from tests.integrations import bridged
from tests.integrations.bridged import Case
from tests.integrations.host import WITHOUT_SWIFT, on_one_rank, on_ranks

pytestmark = WITHOUT_SWIFT

NO_MTP = {"mtp_num_layers": None}


def refusal_of_second(first, second, rank):
    from mcore_qwen35.integrations import register

    register()
    bridged.start(first, pretended_rank=rank)
    bridged.build(first)
    with pytest.raises(UserError) as caught:
        bridged.build(second)
    return str(caught.value)


@pytest.mark.parametrize("order", [1, -1], ids=["second", "first"])
@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        ("qwen3-next", "Etttt|m|L", {}),
        ("qwen3-next-tied", "Ett|tt|L", NO_MTP),
        ("glm4-moe", "Ett|t|tmL", {}),
    ],
    ids=["split", "unsplit", "unregistered"],
)
def test_a_model_that_needs_another_group_is_refused(checkpoint, family, layout, options, order):
    tied = Case(checkpoint("qwen3-next-tied"), "Etttt|m|L", 3, plugin=False)
    other = Case(checkpoint(family), layout, 3, plugin=False, options=options)
    message = on_one_rank(refusal_of_second, *(tied, other)[::order], 1)
    assert "one embedding group" in message and "[0, 1, 2]" in message


def step_beside(case, *others):
    from megatron.core import parallel_state

    bridged.start(case)
    models = bridged.loaded(case)
    group = parallel_state.get_embedding_group()
    for other in others:
        bridged.build(other)
    assert parallel_state.get_embedding_group() is group
    return bridged.step(models)


def test_models_that_need_the_same_group_or_none_leave_the_first_as_it_was(checkpoint):
    case = Case(checkpoint("qwen3-next-tied"), "Etttt|m|L", 3)
    without_copies = Case(checkpoint("qwen3-next"), "Ett|tt|L", 3, options=NO_MTP)
    steps = on_ranks(3, step_beside, case, case, without_copies)
    bridged.assert_same_step(steps, on_ranks(1, bridged.load_and_step, case.single_stage()))


def groups_across_a_restart(*cases):
    import torch.distributed as dist
    from megatron.core import parallel_state

    groups = []
    for case in cases:
        bridged.start(case, pretended_rank=1)
        bridged.build(case)
        groups.append(dist.get_process_group_ranks(parallel_state.get_embedding_group()))
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
    return groups


def test_new_process_groups_get_an_embedding_group_of_their_own(checkpoint):
    cases = [Case(checkpoint(family), "Etttt|m|L", 3) for family in ("qwen3-next-tied", "qwen3-next", "qwen3-next")]
    assert on_one_rank(groups_across_a_restart, *cases) == [[0, 1, 2], [0, 1], [0, 1]]
