"""Our reading and writing of the precision-aware Adam's state, through its own methods. Its step needs a GPU."""

import pytest
import torch

from harness.ranks import on_one_rank

pytestmark = pytest.mark.te


def write_and_read(options, master):
    from transformer_engine.pytorch.optimizers import FusedAdam

    from mcore_qwen35.compat.optimizer_state import OwnedState

    weight = torch.nn.Parameter(master.bfloat16())
    updated = weight if options.get("master_weights") else torch.nn.Parameter(torch.zeros_like(master))
    adam = FusedAdam([updated], **options)
    adam.initialize_state(updated, options.get("store_param_remainders", False))
    state = OwnedState(weight, 0, updated, adam, instance=0, scaled=True)
    with torch.no_grad():
        tensors = state.read()
        for name, values in {"fp32_param": master, "exp_avg": master / 100, "exp_avg_sq": master.square()}.items():
            tensors[name].copy_(values)
        state.commit(tensors)
    return {name: values.detach() for name, values in state.read().items()}, adam.state[updated].get("master_param")


@pytest.mark.parametrize(
    "options",
    [{"master_weights": True}, {"master_weights": True, "store_param_remainders": True}, {}],
    ids=["master", "remainder", "master-kept-by-megatron"],
)
def test_state_comes_back_in_fp32_whatever_form_adam_keeps_it_in(options):
    master = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    read, held = on_one_rank(write_and_read, options | {"exp_avg_dtype": torch.float16}, master)
    assert torch.equal(read["fp32_param"], master) and torch.equal(read["exp_avg_sq"], master.square())
    torch.testing.assert_close(read["exp_avg"], master / 100, rtol=2**-11, atol=0)
    if options.get("store_param_remainders"):
        assert torch.equal(held, master.view(torch.int16)[::2])  # its kernel reads them as the low 16 bits
