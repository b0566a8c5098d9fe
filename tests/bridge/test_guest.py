"""The library does only what its host asked for, and passes over nothing that it was given."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from harness import host
from harness.commands import assert_identical, read_safetensors
from harness.compare import assert_close, relative_error
from harness.ranks import RankError, on_one_rank, on_ranks
from harness.reference import Reference
from harness.tiny import random_tensors, text_config, write_checkpoint
from mcore_qwen35 import UserError

IDS = torch.arange(12)[None] * 7
LABELS = F.pad(IDS[:, 1:], (0, 1), value=-100)


def by_default(folder, **fields):
    from mcore_qwen35 import Bridge

    bridge = Bridge.from_pretrained(folder, **{"dtype": torch.float32} | fields)
    chunks = bridge.get_model()
    bridge.load_weights(chunks)
    return bridge, chunks


def gradients_by_default(folder, with_labels):
    host.start_megatron()
    bridge, (chunk,) = by_default(folder)
    if with_labels:
        chunk(IDS, None, None, LABELS).sum().backward()
    else:
        F.cross_entropy(chunk(IDS, None, None)[0], LABELS[0], reduction="sum").backward()
    return host.gradients_of(bridge, [chunk])


@pytest.mark.parametrize("with_labels", [True, False])
def test_only_the_hosts_loss_moves_the_trunk_and_the_head_learns_only_what_it_is_told(model_folder, with_labels):
    gradients = on_one_rank(gradients_by_default, model_folder(), with_labels)
    reference = Reference(model_folder())
    own, head = host.token_losses(reference, {"input_ids": IDS[0].tolist(), "labels": IDS[0].tolist()})
    weights = reference.named_parameters()
    for loss, is_head in ((0.1 * head.mean(), True), (own.sum(), False)):
        names = [name for name in weights if name.startswith("mtp.") == is_head]
        expected = torch.autograd.grad(loss, [weights[name] for name in names], retain_graph=True)
        if is_head and not with_labels:
            assert not any(gradients[name].any() for name in names)
        else:
            assert_close({name: gradients[name] for name in names}, dict(zip(names, expected, strict=True)))


def after_replacing_parameters(folder):
    host.start_megatron(pp=2)
    bridge, (chunk,) = host.loaded(folder, "Etttt|mL")
    doubled = {name: 2 * parameter.detach() for name, parameter in chunk.named_parameters()}
    chunk.load_state_dict(doubled, assign=True, strict=False)
    chunk.value_head = torch.nn.Linear(2, 1)
    found = host.exported(bridge, [chunk])
    bridge.load_weights([chunk])
    reloaded = host.exported(bridge, [chunk])
    if chunk.pre_process:
        mlp = chunk.decoder.layers[0].mlp
        mlp.linear_fc2 = torch.nn.Sequential(mlp.linear_fc2, torch.nn.Linear(32, 32))
    with pytest.raises(UserError, match="linear_fc2.weight has been removed, wrapped"):  # on both ranks
        host.exported(bridge, [chunk])
    return found, reloaded


def test_an_export_has_the_parameters_that_a_host_put_in_or_is_refused(model_folder):
    source = read_safetensors(model_folder(moe=False))
    found, reloaded = on_ranks(2, after_replacing_parameters, model_folder(moe=False))[1]
    assert_identical(found, {name: 2 * tensor for name, tensor in source.items()})
    assert_identical(reloaded, source)


def inputs_that_would_be_passed_over(folder):
    from megatron.core.packed_seq_params import PackedSeqParams

    host.start_megatron()
    bridge, (chunk,) = host.loaded(folder)
    with pytest.raises(UserError, match="only packed=True"):
        bridge.make_microbatch(IDS, IDS, [[5, 7]], packed=False)
    with pytest.raises(UserError, match="doesn't fit"):
        bridge.make_microbatch(IDS, IDS, [[5, 8]], packed=True)
    positions = torch.arange(12)[None]
    packing = PackedSeqParams("thd", *[torch.tensor([0, 4, 12])] * 2)
    for wrong in (2 * positions, positions.flip(1), 0 * positions, torch.stack([positions, positions // 2, positions])):
        for packed in (None, packing):
            with pytest.raises(UserError, match="position_ids"):
                chunk(IDS, wrong, None, packed_seq_params=packed)
    chunk(IDS, torch.tensor([[*range(4), *range(8)]]), None, packed_seq_params=packing)
    return chunk(IDS, positions + 5, None).detach()


def test_rows_and_positions_are_honoured_or_refused(model_folder):
    from transformers import AutoModelForCausalLM

    logits = on_one_rank(inputs_that_would_be_passed_over, model_folder())
    model = AutoModelForCausalLM.from_pretrained(model_folder())
    assert relative_error(logits, model(IDS, position_ids=torch.arange(5, 17)[None]).logits.detach()) < 1e-4


def middle_stage_without_packing(folder):
    from megatron.core.packed_seq_params import PackedSeqParams

    host.start_megatron(pp=3)
    bridge, chunks = host.loaded(folder, "Et|ttt|mL")
    packing = None if torch.distributed.get_rank() == 1 else PackedSeqParams("thd", *[torch.tensor([0, 4, 12])] * 2)

    def forward_step(_, chunk):
        return chunk(IDS, None, None, LABELS, packed_seq_params=packing), lambda losses: (losses.sum(), None)

    host.run_schedule(bridge, chunks, [None], forward_step, 12, forward_only=True)


def test_a_middle_stage_that_is_not_told_of_the_packing_is_refused(model_folder):
    with pytest.raises(RankError, match="Stages 0 and 1 .* different packed_seq_params"):
        on_ranks(3, middle_stage_without_packing, model_folder())


def with_stock_optimizer(folder, **fields):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    bridge, chunks = by_default(folder, dtype=torch.bfloat16, **fields)
    settings = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
    model = [DistributedDataParallel(bridge.config, settings, chunk) for chunk in chunks]
    adam = OptimizerConfig(lr=1e-2, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(adam, model)

    def step():
        def forward_step(_, chunk):
            return chunk(IDS.to(bridge.device), None, None, LABELS.to(bridge.device)), lambda x: (x.mean(), None)

        model[0].zero_grad_buffer()
        host.run_schedule(bridge, chunks, [None], forward_step, 12, model)
        optimizer.step()

    return bridge, chunks, optimizer, step


def sharded_optimizer_state(folder):
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor

    host.start_megatron()
    _, (chunk,), optimizer, step = with_stock_optimizer(folder)
    step()
    options = {"distrib_optim_sharding_type": "fully_reshardable"}
    state = optimizer.sharded_state_dict(chunk.sharded_state_dict(), metadata=options)
    masters = {each.key: each.data for each in nested_values(state) if isinstance(each, ShardedTensor)}
    return [
        (masters[f"optimizer.state.param.{name}"].to(parameter.dtype).cpu(), parameter.detach().cpu())
        for name, parameter in chunk.named_parameters()
        if name.endswith(("A_log", "dt_bias", "final_layernorm.weight")) and name.startswith("decoder.")
    ]


@pytest.mark.versions
def test_the_distributed_optimizers_own_state_dict_has_each_parameters_master_in_bf16(model_folder):
    pairs = on_one_rank(sharded_optimizer_state, model_folder(moe=False))
    assert {weight.dtype for _, weight in pairs} == {torch.float32, torch.bfloat16}
    assert all(torch.equal(master, weight) for master, weight in pairs)


def loading_behind_the_optimizer(folder):
    host.start_megatron()
    bridge, chunks, optimizer, step = with_stock_optimizer(folder)
    bridge.load_weights(chunks, bridge.random_weights())
    with pytest.raises(UserError, match="reload_model_params"):
        step()
    optimizer.reload_model_params()
    step()
    return host.exported(bridge, chunks)


def test_weights_that_the_optimizer_would_overwrite_are_refused_until_it_reloads(model_folder):
    weights = on_one_rank(loading_behind_the_optimizer, model_folder(moe=False))
    assert all(weight.isfinite().all() for weight in weights.values())


def dense_under_default_expert_sizes(folder):
    host.start_megatron(tp=2, pp=2)
    return host.exported(*by_default(folder))


def test_a_dense_model_takes_megatrons_default_expert_sizes(model_folder):
    found = on_ranks(4, dense_under_default_expert_sizes, model_folder(moe=False))[0]
    assert_identical(found, read_safetensors(model_folder(moe=False)))


def saving_twice(folder, out):
    host.start_megatron()
    for saves in (2, 1):
        bridge, chunks = by_default(folder, dtype=torch.bfloat16)
        chunks[0].requires_grad_(False)
        for _ in range(saves):
            bridge.save_weights(chunks, out)


def test_saving_keeps_another_runs_export_and_the_precision_of_frozen_weights(model_folder, tmp_path):
    on_one_rank(saving_twice, model_folder(moe=False), tmp_path / "hf")
    assert sorted(path.name for path in tmp_path.glob("hf*")) == ["hf", "hf.iter_0000000"]
    assert_identical(read_safetensors(tmp_path / "hf"), read_safetensors(model_folder(moe=False)))


HOST = """
import logging, os, sys, warnings
import torch
import mcore_qwen35

def settings():
    names = ("", "megatron", "torchao", "torch.utils.cpp_extension", "torch.utils._pytree", "mcore_qwen35")
    loggers = [(each.level, list(each.handlers), each.propagate) for each in map(logging.getLogger, names)]
    return loggers, list(warnings.filters), os.sched_getscheduler(0), torch.tensor(1e-40).item()

before = settings()
mcore_qwen35.setup()
assert settings() == before
from megatron.core import parallel_state
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
parallel_state.initialize_model_parallel()
before = settings()
mcore_qwen35.Bridge.from_pretrained(sys.argv[1])
assert settings() == before
"""


def test_the_hosts_loggers_and_warning_filters_stay_as_they_were(model_folder, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    result = subprocess.run([sys.executable, "-c", HOST, model_folder()], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def describing_a_hub_model(folder, model):
    from mcore_qwen35 import Bridge
    from tests.cli.test_hub import serve

    host.start_megatron()
    serve(folder, model)
    return Bridge.from_pretrained("Qwen/Tiny").placement.has_mtp


@pytest.mark.parametrize("has_head", [True, False])
def test_describing_a_hub_model_downloads_no_shard(tmp_path, has_head):
    tensors = {name: x for name, x in random_tensors(text_config()).items() if has_head or "mtp." not in name}
    model = write_checkpoint(tmp_path / "hub", text_config(), tensors, shards=2)
    assert on_one_rank(describing_a_hub_model, tmp_path, model) == has_head
    assert not list(tmp_path.glob("node0/**/*.safetensors"))


def test_a_hub_models_head_is_found_beside_an_older_models_index(tmp_path):
    tensors = random_tensors(text_config())
    headless = {name: x for name, x in tensors.items() if "mtp." not in name}
    model = write_checkpoint(tmp_path / "hub", text_config(), headless, shards=2)
    save_file(tensors, model / "model.safetensors")
    assert on_one_rank(describing_a_hub_model, tmp_path, model)
    assert not list(tmp_path.glob("node0/**/*.safetensors"))


def test_a_hub_models_head_is_found_under_a_wrappers_prefix(tmp_path):
    tensors = {f"_orig_mod.{name}": x for name, x in random_tensors(text_config()).items()}
    model = write_checkpoint(tmp_path / "hub", text_config(), tensors, shards=2)
    assert on_one_rank(describing_a_hub_model, tmp_path, model)
