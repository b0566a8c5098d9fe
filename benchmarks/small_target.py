"""A small model that has learnt some English, and its own generations, for experiments on drafters."""

import json
import runpy
from pathlib import Path
from typing import Any

import yaml

from harness.commands import command, into
from harness.scenarios import merged
from harness.tiny import write_rows

DEMO = Path(__file__).parent.parent / "examples" / "demo"
PROMPT_TOKENS, NEW_TOKENS, TEMPERATURE = 16, 48, 0.7


def small_target(folder: Path) -> dict[str, Any]:
    """The demo's model, trained for twice as long. What `folder` already holds is not made again.

    Returns a run that tunes a drafter on the model's samples, and decodes held-out prompts.
    """
    inputs, samples = folder / "inputs", folder / "samples"
    model = {"model": {"path": str(folder / "target" / "hf"), "dtype": "float32"}}
    demo = yaml.safe_load((DEMO / "demo.yaml").read_text())
    if not (samples / "acceptance.json").exists():
        runpy.run_path(str(DEMO / "prepare.py"))["main"](inputs)
        pretraining = {
            "model": demo["model"] | {"path": str(inputs)},
            "data": demo["data"] | {name: str(inputs / f"{name}.jsonl") for name in ("train", "valid")},
            "train": {"train_iters": 300, "micro_batch_size": 16, "global_batch_size": 16},
            **{name: demo[name] for name in ("optimizer", "mtp")},
        }
        command("train", pretraining, into(folder / "target", export=True), timeout=3600).succeeded()
        sampling = {"prompts": write_prompts(inputs, "train", 2400), "temperature": TEMPERATURE, "drafter": "none"}
        options = {"generate": sampling | {"max_new_tokens": NEW_TOKENS, "batch_size": 256}}
        command("generate", model, options, into(samples), timeout=3600).succeeded()
    tuning = {
        "data": {
            "train": str(samples / "generations.jsonl"),
            "seq_length": PROMPT_TOKENS + NEW_TOKENS,
            "packing": False,
        },
        "train": {"train_iters": 150, "micro_batch_size": 16, "global_batch_size": 16},
        "optimizer": demo["optimizer"] | {"lr": 2e-3},
        "generate": {"prompts": write_prompts(inputs, "valid", 200), "max_new_tokens": NEW_TOKENS, "batch_size": 200},
    }
    return merged(model, tuning)


def write_prompts(inputs: Path, split: str, count: int) -> str:
    """Runs of tokens, evenly spread over the split's text."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(inputs / "tokenizer.json"))
    texts = [json.loads(line)["text"] for line in (inputs / f"{split}.jsonl").read_text().splitlines()]
    ids = tokenizer.encode("\n\n".join(texts)).ids
    starts = (index * (len(ids) - PROMPT_TOKENS) // count for index in range(count))
    rows = [{"input_ids": ids[start : start + PROMPT_TOKENS]} for start in starts]
    return str(write_rows(inputs / f"{split}-prompts.jsonl", rows))


def decoded(*documents: dict[str, Any], name: str = "generate") -> dict[str, Any]:
    """The summary of `generate` or `eval`."""
    return json.loads(command(name, *documents, arguments=["--json"], timeout=3600).succeeded().out)
