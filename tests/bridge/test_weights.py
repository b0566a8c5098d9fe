"""Weights into and out of a host's live chunks."""

import pytest
import torch
import torch.nn.functional as F

from harness import host
from harness.commands import assert_identical, command, into, read_safetensors
from harness.pictures import pictured_rows, write_seeing_model
from harness.ranks import on_one_rank, on_ranks
from harness.tiny import SEQ, one_by_one, random_tensors, text_config, write_checkpoint, write_rows
from mcore_qwen35 import UserError


def round_trip(folder, out, layout, sizes, dtype):
    from megatron.core.transformer.module import Float16Module

    host.start_megatron(**sizes)
    bridge, chunks = host.loaded(folder, layout, dtype=dtype)
    chunks = [Float16Module(bridge.config, chunk) if bridge.config.bf16 else chunk for chunk in chunks]
    bridge.save_weights(chunks, out)
    with pytest.raises(UserError, match="would overwrite its source"):  # on every rank
        bridge.save_weights(chunks, folder)
    return host.exported(bridge, chunks), host.exported(bridge, chunks, split_experts=True)


@pytest.mark.versions
def test_a_release_comes_back_to_the_bit(tmp_path):
    tensors = one_by_one(random_tensors(config := text_config()), lambda name: name.startswith("mtp."))
    tensors = {name: x if name.endswith(("A_log", "attn.norm.weight")) else x.bfloat16() for name, x in tensors.items()}
    tensors["lm_head.weight"][0] = -0.0
    folder, sizes = write_checkpoint(tmp_path / "model", config, tensors), {"pp": 2, "vp": 2, "tp": 2}
    for whole, split in on_ranks(4, round_trip, folder, tmp_path / "hf", "Ett|tt|m|L", sizes, torch.bfloat16):
        assert_identical(whole, tensors)
        assert_identical(split, one_by_one(tensors, lambda name: True))
    assert_identical(read_safetensors(tmp_path / "hf"), tensors)


def test_one_of_our_checkpoints_is_saved_with_the_tower_that_it_trained(base, tmp_path):
    own = {"model": {"path": str(write_seeing_model(tmp_path / "model"))}}
    own["data"] = {"train": str(write_rows(tmp_path / "rows.jsonl", pictured_rows(tmp_path))), "valid": None}
    own["train"] = {"train_iters": 1, "global_batch_size": 2, "trainable": {"language_model": "lora", "vision": "full"}}
    command("train", base(), own, into(tmp_path / "run", export=True)).succeeded()
    on_one_rank(round_trip, tmp_path / "run", tmp_path / "hf", None, {}, torch.float32)
    assert_identical(read_safetensors(tmp_path / "hf"), read_safetensors(tmp_path / "run" / "hf"))


def from_scratch(config_file, layout, pp):
    from mcore_qwen35 import Bridge

    host.start_megatron(pp=pp)
    bridge = Bridge.from_pretrained(config_file, pipeline_model_parallel_layout=layout)
    rank = torch.distributed.get_rank()
    chunks = [bridge.provider(pre_process=rank == 0, post_process=rank == pp - 1, vp_stage=None)]
    assert all(parameter.isnan().all() for parameter in chunks[0].parameters())
    with pytest.raises(UserError, match=r"bridge\.random_weights\(\)"):
        bridge.load_weights(chunks)
    bridge.load_weights(chunks, bridge.random_weights(seed=7))
    return host.exported(bridge, chunks)


def test_random_weights_are_the_same_under_any_layout(tmp_path):
    config_file = write_checkpoint(tmp_path, text_config(), {}) / "config.json"
    (tmp_path / "model.safetensors").unlink()
    alone = on_one_rank(from_scratch, config_file, None, 1)
    assert alone["mtp.fc.weight"].float().std() == pytest.approx(0.02, rel=0.1)
    assert_identical(on_ranks(3, from_scratch, config_file, "Etttt|m|L", 3)[1], alone)


def after_two_steps(folder, overlap, habit):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    host.start_megatron(pp=2)
    bridge, chunks = host.loaded(folder, "Etttt|mL")
    sharding = {"use_distributed_optimizer": True, "overlap_param_gather": overlap}
    settings = DistributedDataParallelConfig(overlap_grad_reduce=overlap, bucket_size=2000, **sharding)
    model = [DistributedDataParallel(bridge.config, settings, chunk) for chunk in chunks]
    optimizer, ids = get_megatron_optimizer(OptimizerConfig(lr=1e-2, **sharding), model), torch.arange(SEQ)[None]

    def forward_step(_, chunk):
        return chunk(ids, None, None, F.pad(ids[:, 1:], (0, 1), value=-100)), lambda x: (x.mean(), x.mean().item())

    for step in range(2):
        model[0].zero_grad_buffer()
        host.run_schedule(bridge, chunks, [None], forward_step, SEQ, model)
        if habit == "exports before the optimizer's step" and step == 0:
            host.exported(bridge, chunks)
        optimizer.step()
    if habit == "evaluates first":
        with torch.no_grad():
            return host.run_schedule(bridge, chunks, [None], forward_step, SEQ, model, forward_only=True)
    if habit == "disables the hook" and overlap:
        model[0].disable_forward_pre_hook(param_sync=False)
    return host.exported(bridge, model if habit == "disables the hook" else chunks)


@pytest.mark.versions
@pytest.mark.parametrize("habit", ["exports before the optimizer's step", "evaluates first", "disables the hook"])
def test_a_host_never_sees_weights_that_an_overlapped_gather_has_yet_to_bring(model_folder, habit):
    plain, overlapped = (on_ranks(4, after_two_steps, model_folder(tied=True), on, habit) for on in (False, True))
    torch.testing.assert_close(overlapped, plain, rtol=1e-3, atol=1e-3)


def names_once_the_source_is_gone(folder):
    host.start_megatron()
    bridge, chunks = host.loaded(folder)
    (folder / "model.safetensors").unlink()
    return list(host.exported(bridge, chunks))


def test_an_export_keeps_the_sources_names_once_its_files_are_gone(tmp_path):
    tensors = one_by_one(random_tensors(config := text_config()), lambda name: True)
    names = on_one_rank(names_once_the_source_is_gone, write_checkpoint(tmp_path, config, tensors))
    assert sorted(names) == sorted(tensors)
