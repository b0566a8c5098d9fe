"""`megatron sft` itself, from its arguments to the saved checkpoint, with the options of the example launch."""

import json
import os
import re
import shlex
import string
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from mcore_qwen35.integrations import MS_SWIFT_PLUGIN
from tests.integrations import bridged
from tests.integrations.families import FAMILIES, IMAGE, VIDEO
from tests.integrations.host import WITH_SWIFT, on_ranks
from tests.support import tiny
from tests.support.compare import assert_close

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
    words = shlex.split(EXAMPLE.read_text().partition("megatron sft \\")[2].replace("\\\n", " "))
    return dict(zip(words[:-1:2], words[1::2], strict=True))


def sft(options):
    from swift.megatron.pipelines.train.sft import MegatronSft
    from swift.megatron.trainers import base

    # These compile CUDA kernels and read the GPU's memory.
    base.warmup_jit_function = lambda config, args: None
    torch.cuda.max_memory_reserved = lambda device=None: 0
    os.environ |= {"LOCAL_RANK": os.environ["RANK"], "LOCAL_WORLD_SIZE": os.environ["WORLD_SIZE"]}
    bridged.join_world()
    MegatronSft([str(word) for pair in options.items() if pair[1] is not None for word in pair]).main()


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """`train(family, ranks, changed options)`: the logged rows, and the saved tensors."""
    data = tmp_path_factory.mktemp("data") / "chat.jsonl"
    turns = [(f"{a} + {a * a}?", f"It is {a + a * a}" + ", yes" * (a % 4)) for a in range(24)]
    roles = ("user", "assistant")
    tiny.write_rows(
        data, [{"messages": [{"role": r, "content": c} for r, c in zip(roles, turn, strict=True)]} for turn in turns]
    )

    def run(family, ranks, changes):
        model, output = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("output")
        config, tensors = FAMILIES[family]()
        write_processor(tiny.write_checkpoint(model, config, tensors), "vision_config" in config)
        small = {
            "--external_plugins": MS_SWIFT_PLUGIN,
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
        on_ranks(ranks, sft, example_options() | small | changes)
        rows = [json.loads(line) for line in (output / "logging.jsonl").read_text().splitlines()]
        names = re.compile("loss|mtp_._loss|grad_norm|load_balancing_loss")
        logged = [{name: row[name] for name in row if names.fullmatch(name)} for row in rows if "loss" in row]
        return logged, load_file(output / "checkpoint-2" / "model.safetensors"), tensors

    return run


@pytest.mark.parametrize(
    ("family", "layout", "pp"),
    [("qwen3.5-moe", "E|tt|tt|mL", 2), ("qwen3.5-tied", "Et|t|t|t|m|L", 3), ("qwen3-next", "Etttt|m|L", 3)],
)
def test_two_steps_log_and_save_what_one_stage_does_without_the_plugin(train, family, layout, pp):
    pipeline = ("--pipeline_model_parallel_layout", "--pipeline_model_parallel_size")
    rows, saved, source = train(family, pp, dict(zip(pipeline, (layout, pp), strict=True)))
    expected_rows, expected, _ = train(family, 1, dict.fromkeys(["--external_plugins", *pipeline]))
    assert len(rows) == 2 and {"loss", "mtp_1_loss", "grad_norm"} <= rows[0].keys()
    for row, expected_row in zip(rows, expected_rows, strict=True):
        assert row == pytest.approx(expected_row, rel=1e-5)
    assert_close(saved, expected)
    assert not torch.equal(saved["mtp.fc.weight"], source["mtp.fc.weight"])
