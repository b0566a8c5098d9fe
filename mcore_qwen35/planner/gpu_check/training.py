"""The cases that run `train` and `generate` on the small model."""

import json
from collections.abc import Sequence
from functools import cache, partial

import torch

from mcore_qwen35.model.architecture.language_model import read_architecture
from mcore_qwen35.planner.gpu_check import parity
from mcore_qwen35.planner.gpu_check.launcher import Launcher
from mcore_qwen35.planner.gpu_check.report import Findings
from mcore_qwen35.planner.gpu_check.samples import SMALL_MODEL, Config, Samples, merged

_NEW_TOKENS = 8
# FP8's rounding moves a gradient by up to a fifth. A gradient that is left at zero has an error of 1.
_FP8_GRADIENT_LIMIT = 0.75


class TrainingChecks:
    def __init__(self, samples: Samples, launcher: Launcher) -> None:
        self._samples = samples
        self._launcher = launcher
        self._cached_transformers = cache(self._transformers)

    def against_transformers(self, settings: Config, stops: Sequence[int] = (2, 3)) -> Findings:
        """Trains to each of `stops` in turn, with `settings` laid over the small model's run."""
        config = merged(self._samples.text_run(), settings)
        run_dtype = config["model"].get("dtype", "bfloat16")
        ours = self._ours(config, stops)
        with self._samples.lock:
            exact = self._cached_transformers(run_dtype, torch.float32)
            gradient_limit: float | parity.Steps = parity.FP32_LIMIT
            precision = run_dtype
            if config.get("megatron", {}).get("fp8"):
                gradient_limit = _FP8_GRADIENT_LIMIT
                precision = "FP8"
            elif run_dtype == "bfloat16":
                gradient_limit = self._cached_transformers(run_dtype, torch.bfloat16)
        ours = parity.named_as_transformers(ours, read_architecture(SMALL_MODEL, "the small model"), exact)
        return parity.compare(ours, exact, parity.LOSS_LIMITS[precision], gradient_limit)

    def against_one_cpu_rank(self, feature: Config, placing: Config, has_images: bool) -> Findings:
        """transformers has no such training. `placing` holds the backend and the layout, which the CPU run lacks."""
        files = self._samples.image_run() if has_images else self._samples.text_run()
        sizes: Config = {"data": {"seq_length": 2 * self._samples.longest_row}, "train": {"global_batch_size": 2}}
        config = merged(files, {"model": {"dtype": "float32"}}, sizes, feature)
        ours = self._ours(merged(config, placing), (parity.STEPS,))
        on_cpu = self._ours(config, (parity.STEPS,), on_cpu=True)
        return parity.compare(ours, on_cpu, parity.FP32_LIMIT, parity.FP32_LIMIT)

    def greedy_decoding(self, placing: Config) -> Findings:
        files = self._samples.text_run()
        folder = self._launcher.new_folder()
        settings: Config = {
            "model": {"dtype": "float32"},
            "generate": {"prompts": files["data"]["train"], "max_new_tokens": _NEW_TOKENS, "stop_token_ids": []},
            "output": {"dir": str(folder)},
        }
        self._launcher.command("generate", merged(files, settings, placing))
        rows = [json.loads(line) for line in (folder / "generations.jsonl").read_text().splitlines()]
        shortfalls = []
        with self._samples.lock, torch.no_grad():
            reference = self._samples.reference(torch.float32)
            for row in rows:
                ids = torch.tensor(row["input_ids"])
                logits = reference.logits(ids)[0][-_NEW_TOKENS - 1 : -1]
                chosen = logits.gather(1, torch.tensor(row["output_ids"])[:, None])[:, 0]
                shortfalls += (logits.amax(1) - chosen).tolist()
        # Where two tokens' logits are equal but for rounding, either is right.
        right = sum(shortfall <= parity.FP32_LIMIT for shortfall in shortfalls)
        wanted = len(self._samples.rows) * _NEW_TOKENS
        return Findings(right == wanted, f"{right} of {wanted} tokens are transformers' likeliest")

    def _ours(self, config: Config, stops: Sequence[int], on_cpu: bool = False) -> parity.Steps:
        train = partial(self._launcher.command, "train", on_cpu=on_cpu)
        return parity.our_steps(train, self._launcher.new_folder(), config, stops)

    def _transformers(self, run_dtype: str, dtype: torch.dtype) -> parity.Steps:
        return parity.transformers_steps(self._samples.reference(dtype), self._samples.rows, run_dtype)
