"""The acceptance length of a small model's MTP head, tuned with each loss on equal data, steps and trials."""

import argparse
import json
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from benchmarks.small_target import NEW_TOKENS, decoded, small_target, write_prompts
from harness.commands import command, into, read_metrics
from harness.scenarios import merged
from harness.tiny import write_rows

LOSSES, RATES, SEEDS, ITERATIONS = ("cross_entropy", "kl", "tv"), (1e-3, 3e-3, 1e-2, 3e-2), (1, 2, 3), 300
DECODINGS = {
    "greedy": {"temperature": 0},
    "T=1, greedy drafts": {"temperature": 1},
    "T=1, sampled drafts": {"temperature": 1, "draft_sample_method": "probabilistic"},
}
LOGGED = {"T=1, greedy drafts": "greedy_draft_acceptance", "T=1, sampled drafts": "acceptance"}


def own_text(target: dict[str, Any], prompts: str, folder: Path) -> str:
    if not (folder / "acceptance.json").exists():
        sampling = {"prompts": prompts, "temperature": 1, "drafter": "none", "max_new_tokens": NEW_TOKENS}
        decoded({"model": target["model"], "generate": sampling | {"batch_size": 256}}, into(folder))
    return str(folder / "generations.jsonl")


def prepared(folder: Path) -> dict[str, Any]:
    """Of the held-out prompts, the first third choose the learning rate, and the rest are measured on."""
    target, inputs = small_target(folder), folder / "inputs"
    held_out = list(map(json.loads, Path(write_prompts(inputs, "valid", 600)).read_text().splitlines()))
    prompts = {
        "train": write_prompts(inputs, "train", 4800),
        "choosing": str(write_rows(inputs / "choosing.jsonl", held_out[:200])),
        "measuring": str(write_rows(inputs / "measuring.jsonl", held_out[200:])),
    }
    train, *valid = ({"name": name, "path": own_text(target, path, folder / name)} for name, path in prompts.items())
    tuning = {
        "mtp": {"num_steps": 3, "loss_scaling_factor": 1},
        "data": {"train": train["path"], "valid": valid},
        "train": {"trainable": "mtp", "train_iters": ITERATIONS, "eval_interval": 0, "eval_iters": 25},
        "generate": {"prompts": prompts["measuring"], "batch_size": 400},
        "eval": {"compare_plain": False},
    }
    return merged(target, tuning)


def tuned(common: dict[str, Any], folder: Path, loss: str, rate: float, seed: int) -> dict[str, Any]:
    """Returns the run, once it has trained. With no learning rate, one iteration only validates the head."""
    own = {"mtp": {"loss": loss}, "optimizer": {"lr": rate, "min_lr": rate / 10}, "generate": {"seed": seed}}
    own["train"] = {"seed": seed} if rate else {"seed": seed, "train_iters": 1}
    run = merged(common, own, into(folder / f"{loss}-{rate:g}-{seed}"))
    command("train", run, timeout=3600).succeeded()
    return run


def validation(run: dict[str, Any]) -> dict[str, float]:
    return read_metrics(Path(run["output"]["dir"]))[-1]


def report(name: str, runs: list[dict[str, Any]]) -> None:
    for decoding, options in DECODINGS.items():
        summaries = [decoded(run, {"generate": options}, name="eval") for run in runs]
        lengths = [summary["acceptance_length"] for summary in summaries]
        rates = [fmean(each) for each in zip(*(summary["rate_per_position"] for summary in summaries), strict=True)]
        line = f"{name:24}{decoding:22}{fmean(lengths):.3f} +- {stdev(lengths):.3f}   {_listed(rates)}"
        if logged := LOGGED.get(decoding):
            keys = [f"valid_mtp_step{step}_{logged}/measuring" for step in (1, 2, 3)]
            line += f"   {_listed([fmean(validation(run)[key] for run in runs) for key in keys])}"
        print(line, flush=True)


def _listed(values: list[float]) -> str:
    return " ".join(f"{value:.3f}" for value in values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/drafters"), help="runs in it are resumed")
    folder = parser.parse_args().folder.resolve()
    common = prepared(folder)
    print(f"{'':46}{'length':17}{'by position':20}logged", flush=True)
    report("before tuning", [tuned(common, folder, LOSSES[0], 0, seed) for seed in SEEDS])
    for loss in LOSSES:
        trials = [validation(tuned(common, folder, loss, rate, SEEDS[0])) for rate in RATES]
        scores = [trial["valid_mtp_acceptance_length/choosing"] for trial in trials]
        print(f"{loss}: at the learning rates {RATES}, expected lengths of {_listed(scores)}", flush=True)
        best = RATES[scores.index(max(scores))]
        report(f"{loss}, lr {best:g}", [tuned(common, folder, loss, best, seed) for seed in SEEDS])


if __name__ == "__main__":
    main()
