"""A NaN is traced to its rank, layer and rows, and can be got past. Spikes are skipped."""

import json
import re
from functools import partial

import pytest
import torch

from harness.commands import assert_identical, command, into, read_checkpoint, read_failure, read_metrics
from harness.releases import release, write_release
from harness.scenarios import merged, parallel
from harness.tiny import SEQ, VOCABULARY, random_tensors, text_config, write_checkpoint, write_rows

POISON = VOCABULARY - 1


@pytest.fixture
def poisoned(base, tmp_path):
    """Rows of half a sequence. Only that on line 11, after a blank one, has the token that `overflow` acts on."""
    rows = [{"input_ids": [(7 * row + at) % POISON for at in range(SEQ // 2)]} for row in range(16)]
    rows[9]["input_ids"][3] = POISON
    path = write_rows(tmp_path / "rows.jsonl", rows)
    path.write_text("\n" + path.read_text())
    own = {"data": {"train": str(path), "valid": None}, "train": {"global_batch_size": 4, "save_interval": 1}}
    return merged(base(), own, {"train": {"train_iters": 4}}, into(tmp_path / "out"))


def overflow(backward=False):
    """Makes the output of decoder layer 2, or its gradient, infinite at that token."""
    from mcore_qwen35.pipeline.chunk import ModelChunk

    run_layers = ModelChunk.run_layers

    def run_with_a_fault(chunk, states, inputs):
        if 2 not in chunk.plan.layers:
            return run_layers(chunk, states, inputs)
        ways = chunk.tp_group.size()
        at = (inputs.tokens == POISON).T.chunk(ways)[chunk.tp_group.rank()][..., None]

        def spoil(module, arguments, output):
            if backward and output[0].requires_grad:
                output[0].register_hook(lambda grad: grad.masked_fill(at, torch.inf))
            return output if backward else (output[0].masked_fill(at, torch.inf), *output[1:])

        with chunk.decoder.layers[2 - chunk.plan.layers.start].mlp.register_forward_hook(spoil):
            return run_layers(chunk, states, inputs)

    ModelChunk.run_layers = run_with_a_fault


@pytest.mark.parametrize(
    ("options", "iteration", "rank"),
    [
        (parallel("Ett|tt|m|L"), 3, 1),
        pytest.param(parallel("Et|t|t|tmL", 2, world=4), 3, 1, marks=pytest.mark.versions),
        (merged(parallel(tp=2, cp=2), {"data": {"packing": True}, "train": {"micro_batch_size": 2}}), 2, 1),
    ],
    ids=["pipeline", "interleaved replicas", "packed TP CP"],
)
def test_a_nan_is_traced_to_its_rank_layer_and_row(poisoned, tmp_path, options, iteration, rank):
    result = command("train", poisoned, options, prepare=overflow)
    words = f"nan at iteration {iteration}", "decoder layer 2 (MLP)", f"on rank {rank} on "
    result.assert_refused(*words, f"train.iterations_to_skip={iteration}.", status=1)
    assert re.findall(r"rows.jsonl, line (\d+)", result.err) == ["11"]
    failure = read_failure(tmp_path / "out")
    assert (failure["kind"], failure["rank"], failure["iteration"]) == ("not_finite", rank, iteration)
    assert (
        len(read_metrics(tmp_path / "out")) == len(list((tmp_path / "out" / "checkpoints").iterdir())) == iteration - 1
    )


def test_a_nan_in_the_backward_pass_is_traced_too(poisoned):
    recompute = {"megatron": {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]}}
    result = command("train", poisoned, parallel("Et|ttt|mL"), recompute, prepare=partial(overflow, backward=True))
    result.assert_refused("grad_norm is nan at iteration 3", "a gradient of decoder layer 2, on rank 1", status=1)
    assert re.findall(r"rows.jsonl, line (\d+)", result.err) == ["11"]


def test_a_nan_in_validation_names_its_row(poisoned):
    valid = {"data": {"valid": poisoned["data"]["train"]}, "train": {"train_iters": 1}}
    command("train", poisoned, valid, prepare=overflow).assert_refused("valid_lm_loss is nan", "line 11. ", status=1)


def test_skipping_the_iteration_trains_as_if_its_rows_were_not_there(poisoned, tmp_path):
    assert command("train", poisoned, prepare=overflow).status == 1
    result = command("train", poisoned, arguments=["train.iterations_to_skip=3"], prepare=overflow).succeeded()
    assert "iteration 3 is skipped" in result.out
    assert [row["lm_loss"] is None for row in read_metrics(tmp_path / "out")] == [False, False, True, False]
    rows = list(map(json.loads, (tmp_path / "rows.jsonl").read_text().split("\n")[1:-1]))
    clean = {"data": {"train": str(write_rows(tmp_path / "clean.jsonl", rows[:8] + rows[12:]))}}
    command("train", poisoned, clean, {"train": {"train_iters": 3}}, into(tmp_path / "clean")).succeeded()
    assert_identical(read_checkpoint(tmp_path / "out"), read_checkpoint(tmp_path / "clean"))


@pytest.mark.parametrize("key", ["max_loss_spike", pytest.param("max_grad_norm_spike", marks=pytest.mark.versions)])
def test_all_ranks_skip_a_spike_even_just_after_a_resume(base, tmp_path, key):
    rows = [{"input_ids": list(range(row, row + 8))} for row in range(22)]

    def run(name, rows, **train):
        data = {"train": str(write_rows(tmp_path / f"{name}.jsonl", rows)), "valid": None}
        own = {"data": data, "train": {"global_batch_size": 2, **train}, "ddp": {"overlap_param_gather": True}}
        return command("train", base(moe=False), parallel("Etttt|mL", world=4), own, into(tmp_path / name)).succeeded()

    spiky = [*rows[:18], rows[18] | {"loss_scale": 50}, *rows[19:]]
    run("spiky", spiky, train_iters=9, **{key: 3})
    assert f"above train.{key} (3) times its median" in run("spiky", spiky, train_iters=11, **{key: 3}).out
    assert [row["iteration"] for row in read_metrics(tmp_path / "spiky") if "skipped" in row] == [10]
    run("clean", rows[:18] + rows[20:], train_iters=10)
    assert_identical(read_checkpoint(tmp_path / "spiky"), read_checkpoint(tmp_path / "clean"))


@pytest.mark.parametrize(
    ("name", "value"), [("mtp.fc.weight", torch.nan), ("model.layers.1.mlp.gate.weight", -torch.inf)]
)
def test_a_source_that_is_not_finite_is_refused_by_the_tensors_name(base, tmp_path, name, value):
    tensors = random_tensors(text_config())
    tensors[name][-1, -1] = value
    source = {"model": {"path": str(write_checkpoint(tmp_path / "model", text_config(), tensors))}}
    result = command("train", base(), source, parallel("Etttt|m|L"), into(tmp_path / "out"))
    result.assert_refused(f"The tensor {name} in", "a NaN or an infinity")
    assert read_failure(tmp_path / "out")["kind"] == "refused" and not (tmp_path / "out" / "status").exists()


def test_an_export_refuses_a_nan_that_it_would_only_copy(base, tmp_path):
    config, tensors = release("qwen3.5-dense")
    tensors["model.visual.pos_embed.weight"][3, 3] = torch.nan
    source = {"model": {"path": str(write_release(tmp_path / "model", config, tensors))}, "train": {"train_iters": 0}}
    command("train", base(), source, into(tmp_path / "out", export=True)).assert_refused(
        "model.visual.pos_embed.weight"
    )
    assert not (tmp_path / "out" / "hf").exists()


def test_a_start_that_is_refused_as_the_weights_load_leaves_the_status_alone(base, tmp_path):
    command("train", base(), {"train": {"train_iters": 1}}, into(tmp_path)).succeeded()
    with next((tmp_path / "checkpoints").glob("*/*.distcp")).open("r+b") as file:
        file.seek(1000)
        file.write(b"1" * 1000)
    command("train", base(), parallel(pp=2), into(tmp_path)).assert_refused("is damaged")
    assert (tmp_path / "status").read_text() == "finished\n"
