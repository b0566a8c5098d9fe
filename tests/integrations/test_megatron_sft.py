"""`megatron sft` itself, from its arguments to the saved checkpoint, with the options of the example launch."""

import json
import os
import re
import shlex
import string
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from harness import adam, tiny
from harness.compare import assert_close
from harness.ranks import RankError
from mcore_qwen35.integrations.ms_swift.__main__ import main
from tests.integrations import bridged
from tests.integrations.families import FAMILIES, IMAGE, VIDEO
from tests.integrations.host import WITH_SWIFT, on_ranks

pytestmark = WITH_SWIFT

EXAMPLE = Path(__file__).parents[2] / "examples" / "ms_swift" / "qwen3.5-397b-a17b.sh"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<think>", "</think>"]


def write_processor(folder, multimodal):
    """A token for each character."""
    import tokenizers
    import transformers

    words = [*SPECIAL, *string.ascii_letters, *string.digits, *" \n.,?+"]
    words += [f"<spare {index}>" for index in range(len(words), VIDEO)]
    vocabulary = {word: index for index, word in enumerate(words)} | {"<|video_pad|>": VIDEO, "<|image_pad|>": IMAGE}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        additional_special_tokens=[*SPECIAL, "<|video_pad|>", "<|image_pad|>"],
    )
    if multimodal:
        images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen3VLVideoProcessor()
        tokenizer = transformers.Qwen3VLProcessor(images, tokenizer, videos)
    tokenizer.save_pretrained(folder)


def example_options():
    words = shlex.split(EXAMPLE.read_text().partition("ms_swift sft \\")[2].replace("\\\n", " "))
    return dict(zip(words[:-1:2], words[1::2], strict=True))


def sft(options):
    """Returns the ids and the shifted labels of each micro-batch that this rank was given."""
    from swift.megatron.pipelines.train.sft import MegatronSft
    from swift.megatron.trainers import MegatronTrainer, base

    # It compiles CUDA kernels.
    base.warmup_jit_function = lambda config, args: None
    os.environ |= {"LOCAL_RANK": os.environ["RANK"], "LOCAL_WORLD_SIZE": os.environ["WORLD_SIZE"]}
    torch.cuda.device_count = lambda: int(os.environ["WORLD_SIZE"])  # it would spread each rank over the spare GPUs
    torch.cuda.set_device(int(os.environ["RANK"]))
    bridged.join_world()
    batches = []
    get_batch = MegatronTrainer.get_batch

    def keep(*arguments, **named):
        batch = get_batch(*arguments, **named)
        if batch.get("labels") is not None:
            batches.append((batch["input_ids"].cpu().clone(), batch["labels"].cpu().clone()))
        return batch

    MegatronTrainer.get_batch = keep
    uses_plugin = options.pop("plugin", True)
    words = [str(word) for pair in options.items() if pair[1] is not None for word in pair]
    if uses_plugin:
        sys.argv[1:] = ["sft", *words]
        main()
    else:
        MegatronSft(words).main()
    return batches


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """`train(family, ranks, changed options)`: the logged rows, the saved tensors, and those that it began with."""
    data = tmp_path_factory.mktemp("data") / "chat.jsonl"
    turns = [(f"{a} + {a * a}?", f"It is {a + a * a}" + ", yes" * (a % 4)) for a in range(24)]
    roles = ("user", "assistant")
    tiny.write_rows(
        data, [{"messages": [{"role": r, "content": c} for r, c in zip(roles, turn, strict=True)]} for turn in turns]
    )

    def run(family, ranks, changes, output=None, saved_step=2):
        model, output = tmp_path_factory.mktemp("model"), output or tmp_path_factory.mktemp("output")
        config, tensors = FAMILIES[family]()
        config.get("text_config", config).update(adam.STEADY)
        write_processor(tiny.write_checkpoint(model, config, tensors), "vision_config" in config)
        small = {
            "--model": model,
            "--model_type": config["model_type"],
            "--template": "qwen3_5" if "vision_config" in config else "qwen3",
            "--dataset": data,
            "--output_dir": output,
            "--add_version": "false",
            "--check_model": "false",
            "--tensor_model_parallel_size": 1,
            "--expert_model_parallel_size": 1,
            "--torch_dtype": "float32",
            "--bf16": "false",
            "--fp16": "false",
            "--max_length": 128,
            "--packing": "false",
            "--micro_batch_size": 2,
            "--global_batch_size": 12,
            "--train_iters": 2,
            "--logging_steps": 1,
            "--lr": 1e-2,
            "--lr_warmup_fraction": None,
            # Adam with a tiny epsilon turns rounding noise in a gradient near zero into a whole step.
            "--adam_eps": 1e-3,
            "--dataloader_num_workers": 0,
            "--dataloader_pin_memory": "false",
            "--attention_backend": "auto",
            "--moe_permute_fusion": "false",
            "--no_save_optim": "true",
            "--no_save_rng": "true",
        }
        run.batches = on_ranks(ranks, sft, example_options() | small | changes)[-1]
        rows = [json.loads(line) for line in (output / "logging.jsonl").read_text().splitlines()]
        names = re.compile("loss|mtp_._loss|grad_norm|load_balancing_loss")
        logged = [{name: row[name] for name in row if names.fullmatch(name)} for row in rows if "loss" in row]
        (saved,) = (output / f"checkpoint-{saved_step}").glob("*.safetensors")
        return logged, load_file(saved), tensors

    return run


def pipeline(layout, pp):
    return {"--pipeline_model_parallel_layout": layout, "--pipeline_model_parallel_size": pp}


ONE_STAGE = pipeline(None, 1) | {"plugin": False}
PACKED = {"--packing": "true", "--micro_batch_size": 1, "--global_batch_size": 4}
OVERLAPPED = {"--overlap_grad_reduce": "true", "--overlap_param_gather": "true", "--split_dataset_ratio": 0.5}


@pytest.mark.parametrize(
    ("family", "layout", "pp", "dp", "options"),
    [
        ("qwen3.5-moe", "E|tt|tt|mL", 2, 1, PACKED),
        ("qwen3.5-tied", "Et|t|t|t|m|L", 3, 1, {}),
        ("qwen3-next", "Etttt|m|L", 3, 2, OVERLAPPED),
    ],
)
def test_two_steps_log_and_save_what_one_stage_does_without_the_plugin(train, family, layout, pp, dp, options):
    rows, saved, source = train(family, pp * dp, pipeline(layout, pp) | options)
    expected_rows, expected, _ = train(family, dp, ONE_STAGE | options)
    assert len(rows) == 2 and {"loss", "mtp_1_loss", "grad_norm"} <= rows[0].keys()
    for row, expected_row in zip(rows, expected_rows, strict=True):
        assert row == pytest.approx(expected_row, rel=1e-5)
    assert_close(saved, expected, tolerance=1e-5)
    assert not torch.equal(saved["mtp.fc.weight"], source["mtp.fc.weight"])


def test_three_steps_with_a_resume_are_transformers(train, tmp_path):
    options = pipeline("Etttt|m|L", 3) | {
        "--micro_batch_size": 1,
        "--global_batch_size": 4,
        "--train_iters": 3,
        "--save_steps": 2,
        "--no_save_optim": "false",
        "--no_save_rng": "false",
        "--moe_aux_loss_coeff": 0,
        "--cross_entropy_loss_fusion": "false",  # Megatron's fused loss rounds its gradient to bf16.
        "--lr_decay_style": "constant",
        "--weight_decay": 0,
        "--clip_grad": 0,
        "--adam_eps": adam.EPSILON,
        "--adam_beta1": adam.BETAS[0],
        "--adam_beta2": adam.BETAS[1],
    }
    rows, saved, _ = train("qwen3.5-moe", 3, options, tmp_path / "unbroken", saved_step=3)
    reference = adam.ReferenceRun(**adam.STEADY)
    for step, row in enumerate(rows):
        sums, counts = [], []
        for (ids,), (labels,) in train.batches[4 * step : 4 * step + 4]:
            lm = F.cross_entropy(reference.logits(ids), labels, reduction="sum")
            sums.append(torch.stack([lm, reference.head_losses(ids, labels).sum()]))
            counts.append([(labels >= 0).sum(), (labels[1:] >= 0).sum()])
        sums, counts = torch.stack(sums), torch.tensor(counts)
        reference.step((sums[:, 0].sum() + 0.1 * sums[:, 1].sum()) / counts[:, 0].sum())
        # ms-swift logs the head's loss as the mean of each micro-batch's.
        expected = [(sums[:, 0].sum() / counts[:, 0].sum()).item(), (sums / counts)[:, 1].mean().item()]
        assert [row["loss"], row["mtp_1_loss"]] == pytest.approx(expected, rel=1e-4)
    assert len(rows) == 3
    expected = tiny.one_by_one(reference.weights(), lambda name: name.startswith("mtp."))
    expected = {name.replace("model.", "model.language_model.", 1): weight for name, weight in expected.items()}
    assert_close({name: saved[name] for name in expected}, expected)

    resume = {"--mcore_model": tmp_path / "unbroken" / "checkpoint-2", "--finetune": "false"}
    rows, resumed, _ = train("qwen3.5-moe", 3, options | resume, saved_step=3)
    assert len(rows) == 1
    assert_close({name: resumed[name] for name in expected}, expected)


def test_lora_trains_and_saves_the_adapters_of_one_stage(train):
    """Each rank draws its own adapters, so only the first losses, which they don't yet touch, can be compared."""
    lora = {"--tuner_type": "lora", "--merge_lora": "false"}
    rows, saved, _ = train("qwen3.5-tied", 2, pipeline("Etttt|mL", 2) | lora)
    expected_rows, expected, _ = train("qwen3.5-tied", 1, ONE_STAGE | lora)
    for name in ("loss", "mtp_1_loss"):
        assert rows[0][name] == pytest.approx(expected_rows[0][name], rel=1e-5)
    assert saved.keys() == expected.keys() and any(".mtp." in name for name in saved)
    assert all(tensor.any() for tensor in saved.values())


def test_new_tokens_are_refused_where_the_copies_of_the_embedding_would_differ(train):
    with pytest.raises(RankError, match="UserError: .*--new_special_tokens would"):
        train("qwen3-next", 2, pipeline("Etttt|mL", 2) | {"--new_special_tokens": "<new>"})
