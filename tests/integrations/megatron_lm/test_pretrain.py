"""Megatron-LM's own `pretrain`, from its flags to its checkpoints, against transformers."""

import importlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import adam, host, tiny
from harness.compare import assert_close
from harness.device import MEGATRON, hide
from harness.forking import on_ranks_after
from mcore_qwen35 import UserError
from mcore_qwen35.cli.main import run_command

pytestmark = [pytest.mark.te, pytest.mark.skipif(MEGATRON < (0, 19), reason="the wheel has no megatron.training")]

EXAMPLE = Path(__file__).parents[3] / "examples" / "megatron_lm" / "qwen3.5-397b-a17b.sh"
END_OF_DOCUMENT = tiny.VOCABULARY - 1
MTP_FACTOR = 0.3
BATCH = 6
PRECISION_AWARE = "--use-distributed-optimizer --use-precision-aware-optimizer"


def prepare():
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    importlib.import_module("mcore_qwen35.integrations.megatron_lm.training")
    hide("fla")  # Its kernels take seconds for each layer in Triton's interpreter.


def write_data(prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    generator = torch.Generator().manual_seed(0)
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=np.int32)
    for length in torch.randint(4, 30, (60,), generator=generator).tolist():
        tokens = torch.randint(END_OF_DOCUMENT, (length,), generator=generator)
        builder.add_document(F.pad(tokens, (0, 1), value=END_OF_DOCUMENT), [length + 1])
    builder.finalize(f"{prefix}.idx")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("data") / "text"
    on_ranks_after(prepare, 1, write_data, prefix)
    return prefix


def flags(model, data, *others):
    text = f"""--hf-model {model} --data-path {data} --split 90,10,0 --num-workers 0 --eod-mask-loss
        --tokenizer-type NullTokenizer --null-tokenizer-eod-id {END_OF_DOCUMENT} --seq-length {tiny.SEQ}
        --micro-batch-size 1 --global-batch-size {BATCH} --train-iters 3 --eval-iters 1 --eval-interval 100
        --lr {adam.LR} --lr-decay-style constant --adam-eps {adam.EPSILON} --weight-decay 0 --clip-grad 0
        --adam-beta1 {adam.BETAS[0]} --adam-beta2 {adam.BETAS[1]} --mtp-loss-scaling-factor {MTP_FACTOR}
        --log-interval 1"""
    return shlex.split(" ".join([text, *map(str, others)]))


def pretrain(words, folder):
    """Returns the micro-batches that Megatron-LM's loader gave this rank for training."""
    from megatron.training import get_tensorboard_writer

    from mcore_qwen35.integrations.megatron_lm import training

    host.join()
    seen = []
    flatten = training.flatten_batch_for_packed_sequences

    def keep(batch):
        if torch.is_grad_enabled():
            seen.append({name: values.clone() for name, values in batch.items()})
        return flatten(batch)

    training.flatten_batch_for_packed_sequences = keep
    try:
        training.train([*words, "--tensorboard-dir", str(folder / "tensorboard")])
    except SystemExit as ending:  # --exit-interval
        assert not ending.code
    writer = get_tensorboard_writer()
    if writer:
        writer.close()
    return seen


def logged(folder, name):
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    return [event.value for event in events.Scalars(name)]


def reference_step(reference, microbatches, per_token):
    """Megatron averages each loss over a micro-batch and then over those, or with `per_token` over all tokens."""
    sums, counts = [], []
    for batch in microbatches:
        tokens = batch["tokens"][0]
        labels = batch["labels"][0].masked_fill(batch["loss_mask"][0] == 0, -100)
        bounds = batch["cu_seqlens"][0].unique() if "cu_seqlens" in batch else torch.tensor([0, len(tokens)])
        documents = list(zip(*(x.split(bounds.diff().tolist()) for x in (tokens, labels)), strict=True))
        lm = sum(F.cross_entropy(reference.logits(ids), own, reduction="sum") for ids, own in documents)
        mtp = sum(reference.head_losses(ids, own).sum() for ids, own in documents if len(ids) > 1)
        sums.append(torch.stack([lm, mtp]))
        counts.append([int((labels >= 0).sum()), sum(int((own[1:] >= 0).sum()) for _, own in documents)])
    sums, counts = torch.stack(sums), torch.tensor(counts)
    lm, mtp = sums.sum(0) / counts[:, 0].sum() if per_token else (sums / counts).mean(0)
    reference.step(lm + MTP_FACTOR * mtp)
    return (sums.sum(0) / counts.sum(0)).tolist()


@pytest.mark.parametrize(
    ("options", "layout", "width", "others"),
    [
        pytest.param({}, "Etttt|m|L", 1, "--use-distributed-optimizer", marks=pytest.mark.versions),
        ({"moe": False, "tied": True}, "Etttt|m|L", 1, "--dataloader-inter-document-masking"),
        ({}, "Etttt|mL", 2, "--context-parallel-size 2 --expert-model-parallel-size 2 --calculate-per-token-loss"),
        ({"moe": False}, "Etttt|mL", 2, "--tensor-model-parallel-size 2 --sequence-parallel"),
    ],
    ids=["MoE m|L", "dense m|L, packed", "MoE mL, CP and EP", "dense mL, TP"],
)
def test_three_steps_with_a_resume_and_an_export_are_transformers(
    model_folder, data, tmp_path, options, layout, width, others
):
    options = options | adam.STEADY
    model = model_folder(**options)
    pp = layout.count("|") + 1
    words = flags(model, data, others, f"--pipeline-model-parallel-size {pp} --pipeline-model-parallel-layout {layout}")
    words += ["--save", str(tmp_path / "run"), "--load", str(tmp_path / "run"), "--save-interval", "100"]
    seen = on_ranks_after(prepare, pp * width, pretrain, [*words, "--exit-interval", "2"], tmp_path)[0]
    seen += on_ranks_after(prepare, pp * width, pretrain, words, tmp_path)[0]
    assert len(seen) == 3 * BATCH

    reference = adam.ReferenceRun(**options)
    per_token = "per-token" in others
    lm, mtp = zip(*(reference_step(reference, seen[at : at + BATCH], per_token) for at in (0, 6, 12)), strict=True)
    assert logged(tmp_path, "lm loss") == pytest.approx(lm, rel=1e-4)
    assert logged(tmp_path, "mtp_1 loss") == pytest.approx(mtp, rel=1e-4)
    export = ["export-megatron", str(tmp_path / "run"), "--source", str(model), "--to", str(tmp_path / "hf")]
    assert run_command(export) == 0
    (saved,) = (tmp_path / "hf").glob("*.safetensors")
    assert_close(load_file(saved), reference.weights())

    other = model_folder(**options | {"layers": (tiny.GDN, tiny.ATTENTION)})
    assert run_command([*export, "--source", str(other), "--overwrite"]) == 2


def test_the_examples_flags_log_the_routers_loss_and_each_draft_step_in_bf16(model_folder, data, tmp_path):
    example = EXAMPLE.read_text().partition("mcore_qwen35.integrations.megatron_lm \\")[2].replace("\\\n", " ")
    small = """--pipeline-model-parallel-size 3 --pipeline-model-parallel-layout Et|t|t|t|mm|L --train-iters 1
        --tensor-model-parallel-size 1 --expert-model-parallel-size 1 --mtp-num-layers 2 --mtp-use-repeated-layer
        --lr-warmup-iters 0 --eval-iters 0"""
    words = [word for word in shlex.split(example) if word != "$@"]
    words += flags(model_folder(), data, small, f"--save {tmp_path} --load {tmp_path}")
    on_ranks_after(prepare, 3, pretrain, words, tmp_path)
    for name in ("mtp_1 loss", "mtp_2 loss"):
        assert logged(tmp_path, name) == pytest.approx([np.log(tiny.VOCABULARY)], rel=0.2)
    # It is 1 for routers that share the tokens out evenly, and at most experts / top-k.
    (balance,) = logged(tmp_path, "load_balancing_loss")
    assert 1 <= balance <= 8 / 3


@pytest.mark.versions
def test_gdns_fp32_parameters_stay_fp32_and_train_under_the_optimizers_offload(model_folder, data, tmp_path):
    model = model_folder(moe=False)
    offload = f"--bf16 {PRECISION_AWARE} --optimizer-cpu-offload --optimizer-offload-fraction 0.1"
    words = flags(model, data, offload, "--train-iters 1 --eval-iters 0 --global-batch-size 1 --adam-eps 1e-15")
    on_ranks_after(prepare, 1, pretrain, [*words, "--save", str(tmp_path), "--save-interval=1"], tmp_path)
    assert run_command(["export-megatron", str(tmp_path), "--source", str(model), "--to", str(tmp_path / "hf")]) == 0
    before, after = (load_file(next(folder.glob("*.safetensors"))) for folder in (model, tmp_path / "hf"))
    steps = torch.cat([after[name] - before[name] for name in before if name.endswith(("A_log", "attn.norm.weight"))])
    # Adam's first step moves every weight by the learning rate. Rounding to bf16 would change that.
    assert steps.abs().tolist() == pytest.approx([adam.LR] * len(steps), rel=1e-2)


def refusal(words):
    from mcore_qwen35.integrations.megatron_lm.training import train

    host.join()
    with pytest.raises(UserError) as caught:
        train(words)
    return str(caught.value)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("--hidden-size 64", "--hidden-size contradicts"),
        ("--rotary-base=10000", "--rotary-base contradicts"),
        ("--linear-attention-freq 2", "--linear-attention-freq contradicts"),
        ("--squared-relu", "--squared-relu is for another model"),
        ("--moe-router-score-function sigmoid", "moe_router_score_function would contradict"),
        ("--reset-attention-mask", "--dataloader-inter-document-masking"),
        ("--decoder-first-pipeline-num-layers 1", "--pipeline-model-parallel-layout"),
        ("--mtp-num-layers 2", "--mtp-use-repeated-layer"),
        ("--sft", "Nemotron's chat template"),
        ("--optimizer muon", "'muon' is not supported"),
        (f"--bf16 --grad-reduce-in-bf16 {PRECISION_AWARE}", "reduced in fp32"),
        ("--fp16", "--fp16 is not supported"),
        ("--ckpt-format torch", "torch_dist"),
        ("--perform-rl-step", "--perform-rl-step is for another"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(model_folder, data, given, words):
    repeated = "--num-layers 4 --swiglu --linear-attention-freq 4 --untie-embeddings-and-output-weights"
    (message,) = on_ranks_after(prepare, 1, refusal, flags(model_folder(), data, repeated, given))
    assert words in message


def test_it_runs_under_torchrun_on_the_virtual_gpu(model_folder, data):
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    module = "--local-addr=127.0.0.1 -m mcore_qwen35.rehearsal --without fla -m mcore_qwen35.integrations.megatron_lm"
    pipeline = "--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout Etttt|mL"
    words = flags(model_folder(), data, pipeline, "--train-iters 1 --eval-iters 0 --random-weights")
    command = [sys.executable, *torchrun.split(), *module.split(), *words]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert result.returncode == 0, result.stderr
    # New weights are small, so every token is about as likely as any other.
    assert float(re.search(r"mtp_1 loss: (\S+)", result.stdout)[1]) == pytest.approx(np.log(tiny.VOCABULARY), rel=0.01)
