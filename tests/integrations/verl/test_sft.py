"""verl's SFT trainer, from its command line to its checkpoints, against transformers."""

import os
import re
import shlex
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from harness import adam
from harness.compare import assert_close
from mcore_qwen35.cli.main import run_command
from tests.integrations.verl import host
from tests.integrations.verl.host import under

pytestmark = host.WITH_VERL
pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

MTP_FACTOR = 0.3


def example_overrides():
    text = (host.ROOT / "examples" / "verl" / "sft.sh").read_text().partition("verl.trainer.sft_trainer \\")[2]
    return [word for word in shlex.split(text.replace("\\\n", " ")) if "$" not in word]


def overrides(model, folder, layout, **engine):
    turns = [(f"{a} + {a * a}?", f"It is {a + a * a}" + ", yes" * (a % 3)) for a in range(18)]
    rows = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in turns]
    parquet.write_table(pa.table({"messages": rows}), folder / "train.parquet")
    sizes = {"dtype": "float32", "tensor_model_parallel_size": 1, "expert_model_parallel_size": 1}
    return [
        *example_overrides(),
        *under("model", path=model, mtp__mtp_loss_scaling_factor=MTP_FACTOR),
        *under("engine", **sizes | host.pipeline(layout) | engine),
        *host.adam_overrides("optim"),
        *under("data", train_files=folder / "train.parquet", train_batch_size=6, num_workers=0),
        *under("data", max_token_len_per_gpu=64),
        *under("trainer", default_local_dir=folder / "run", total_epochs=1, logger="[console]"),
    ]


def train(words):
    """Returns each step's rows, with its metrics on the rank that has them."""
    from verl.trainer.sft_trainer import SFTTrainer

    host.join_world()
    trainer = SFTTrainer(host.compose("sft_trainer_engine", words))
    steps = []
    train_batch = trainer.training_client.train_batch

    def watch(data):
        output = train_batch(data=data)
        rows = list(zip(data["input_ids"].unbind(), data["loss_mask"].unbind(), strict=True))
        steps.append((rows, None if output is None else dict(output["metrics"])))
        return output

    trainer.training_client.train_batch = watch
    trainer.fit()
    return steps


def reference_step(reference, rows, detach):
    lm, mtp, count = 0, 0, 0
    for ids, mask in rows:
        labels = F.pad(ids.masked_fill(mask == 0, -100)[1:], (0, 1), value=-100)
        lm += F.cross_entropy(reference.logits(ids), labels, reduction="sum")
        mtp += reference.head_losses(ids, labels, detach).sum()
        count += int(mask.sum())
    reference.step((lm + MTP_FACTOR * mtp) / count)
    return [lm.item() / count, mtp.item() / count]


@pytest.mark.parametrize(
    ("options", "layout", "width", "engine", "packed"),
    [
        ({}, "Etttt|m|L", 1, {"mtp_trains_policy": True}, True),
        ({"moe": False, "tied": True}, "Etttt|mL", 2, {"tensor_model_parallel_size": 2}, False),
    ],
    ids=["MoE m|L, packed", "dense mL, padded, TP"],
)
def test_three_steps_with_a_resume_and_both_exports_are_transformers(
    model_with_tokenizer, tmp_path, options, layout, width, engine, packed
):
    options = options | adam.STEADY
    model = model_with_tokenizer(**options)
    ranks = width * (layout.count("|") + 1)
    words = [*overrides(model, tmp_path, layout, **engine), f"model.use_remove_padding={packed}"]
    steps = host.on_ranks(ranks, train, [*words, "trainer.total_training_steps=2"])[-width]
    steps += host.on_ranks(ranks, train, [*words, "checkpoint.save_contents=[model,optimizer,extra,hf_model]"])[-width]
    assert len(steps) == 3

    reference = adam.ReferenceRun(**options)
    for rows, metrics in steps:
        expected = reference_step(reference, rows, detach="mtp_trains_policy" not in engine)
        assert [metrics["loss"], metrics["mtp_losses/mtp_1_loss"]] == pytest.approx(expected, rel=1e-4)
    assert (
        run_command(["export-megatron", str(tmp_path / "run"), "--source", str(model), "--to", str(tmp_path / "hf")])
        == 0
    )
    for folder in (tmp_path / "hf", tmp_path / "run" / "global_step_3" / "model" / "huggingface"):
        (saved,) = folder.glob("*.safetensors")
        assert_close(load_file(saved), reference.weights())
        assert (folder / "tokenizer.json").is_file()


def test_lora_resumes_and_saves_an_adapter(model_with_tokenizer, tmp_path):
    def run(folder, *ends):
        folder.mkdir()
        words = overrides(model_with_tokenizer(), folder, "Etttt|m|L")
        words += ["model.lora.rank=2", "checkpoint.save_contents=[model,optimizer,extra,hf_model]"]
        for end in ends:
            host.on_ranks(3, train, [*words, f"trainer.total_training_steps={end}"])
        return load_file(folder / "run" / "global_step_2" / "model" / "adapter" / "adapter_model.safetensors")

    unbroken = run(tmp_path / "unbroken", 2)
    assert all(factor.any() for factor in unbroken.values())
    torch.testing.assert_close(run(tmp_path / "resumed", 1, 2), unbroken, rtol=0, atol=0)


def test_it_runs_under_torchrun_in_bf16(model_with_tokenizer, tmp_path):
    host.declare_entry_points(tmp_path)
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    module = "--local-addr=127.0.0.1 -m mcore_qwen35.rehearsal --without fla -m verl.trainer.sft_trainer"
    words = overrides(model_with_tokenizer(), tmp_path, "Etttt|mL", dtype="bfloat16")
    command = [sys.executable, *torchrun.split(), *module.split(), *words, "trainer.total_training_steps=1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": f"{host.ROOT}:{tmp_path}"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert 4 < float(re.search(r"mtp_losses/mtp_1_loss:([\d.]+)", result.stdout)[1]) < 6
