"""The second part of `make gpu-check`: other ways to train, against our CPU run, and decoding, against transformers."""

import json
import tempfile
from pathlib import Path
from typing import Any

import yaml

from benchmarks.sides import run_process, train
from tests.support.commands import into, read_checkpoint
from tests.support.reference import Reference
from tests.support.scenarios import merged, parallel

FEATURES = {
    "three steps, KL": {"mtp": {"num_steps": 3, "loss": "kl", "loss_stage": "mtp"}},
    "head only": {"train": {"trainable": "mtp"}, "mtp": {"num_steps": 2}},
    "LoRA": {"train": {"trainable": "lora"}},
    "DFlash": {"train": {"trainable": "dflash"}},
}
TOLERANCE, NEW_TOKENS = 1e-4, 8


def _first_moments(folder: Path, document: dict[str, Any], **environment: str) -> dict[str, Any]:
    """After one step they are a tenth of the gradients."""
    output = Path(tempfile.mkdtemp(dir=folder)) / "run"
    train(output, document, NVIDIA_TF32_OVERRIDE="0", **environment)
    return {key: value for key, value in read_checkpoint(output).items() if ".exp_avg." in key}


def _decodes_as_transformers(folder: Path, document: dict[str, Any]) -> bool:
    settings = {"prompts": document["data"]["train"], "max_new_tokens": NEW_TOKENS, "stop_token_ids": []}
    (folder / "decode.yaml").write_text(yaml.safe_dump(merged(document, {"generate": settings}, into(folder))))
    run_process("-m", "mcore_qwen35", "generate", folder / "decode.yaml", NVIDIA_TF32_OVERRIDE="0")
    reference = Reference(document["model"]["path"])
    rows = map(json.loads, (folder / "generations.jsonl").read_text().splitlines())
    return all(row["output_ids"] == reference.greedy(row["input_ids"][:-NEW_TOKENS], NEW_TOKENS, None) for row in rows)


def check_features(folder: Path, backends: list[str], ranks: int) -> bool:
    """`folder` holds the model and rows of the first part."""
    base = {
        "model": {"path": str(folder / "model"), "dtype": "float32"},
        "data": {"train": str(folder / "rows.jsonl"), "seq_length": 256},
        "train": {"train_iters": 1, "global_batch_size": 2},
    }
    split, passed = parallel("Ettttm|L" if ranks > 1 else None), True
    print(f"\n{'backend':20}{'in float32':27}{'worst gradient':>16}")
    for name, options in FEATURES.items():
        exact = _first_moments(folder, merged(base, options), CUDA_VISIBLE_DEVICES="")
        for backend in backends:
            try:
                found = _first_moments(folder, merged(base, options, split, {"model": {"backend": backend}}))
            except RuntimeError as error:
                print(f"{backend:20}{name:27}FAILED TO RUN\n{error}")
                passed = False
                continue
            errors = [float((found[key] - wanted).norm() / (wanted.norm() + 1e-30)) for key, wanted in exact.items()]
            good = all(error <= TOLERANCE for error in errors)
            print(f"{backend:20}{name:27}{max(errors):16.1e}  {'ok' if good else 'FAILED'}")
            passed &= good
    good = _decodes_as_transformers(folder, merged(base, split))
    print(f"{'torch':20}{'greedy decoding with drafts':43}  {'ok' if good else 'FAILED'}")
    return passed and good
