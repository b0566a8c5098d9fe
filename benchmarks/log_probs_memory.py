"""Counts the peak memory of log-probabilities and entropy, forward and backward, beside verl's default path.

It runs at full size on the virtual GPU with no values, in an environment that has verl.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

from mcore_qwen35.planner.virtual_gpu.virtual_gpu import plug_in

TOKENS = 8192
VOCABULARY = 248_320
HIDDEN = 4096


def main() -> None:
    plug_in(has_values=False)
    import torch
    import torch.distributed as dist
    from megatron.core import parallel_state
    from torch import Tensor
    from verl.workers.engine import MegatronEngineWithLMHead

    from mcore_qwen35.kernels import triton_log_probs
    from mcore_qwen35.kernels.log_probs import log_probs_and_entropy
    from mcore_qwen35.kernels.main_grad import allow_no_gradient
    from mcore_qwen35.planner.virtual_gpu.counts import MEMORY

    # Triton's interpreter needs values. The two kernels work in place, and their launches allocate nothing.
    triton_log_probs._row_statistics = triton_log_probs._write_log_prob_gradient = _NoLaunch()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    hidden = torch.empty(TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    weight = torch.empty(VOCABULARY, HIDDEN, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    vars(weight).update(main_grad=torch.empty_like(weight, dtype=torch.float32))
    allow_no_gradient(weight)
    labels = torch.zeros(TOKENS, dtype=torch.long, device="cuda")
    temperatures = torch.ones(TOKENS, device="cuda")

    def ours() -> Tensor:
        return log_probs_and_entropy(hidden, weight, labels, temperatures).sum()

    def verls(with_entropy: bool) -> Tensor:
        # The weight is detached, since Megatron adds its gradient straight into `main_grad` too.
        # `Float16Module` upcasts the logits.
        logits = torch.nn.functional.linear(hidden, weight.detach())[None].float()
        engine = SimpleNamespace(engine_config=SimpleNamespace(entropy_from_logits_with_chunking=False))
        results = MegatronEngineWithLMHead._lm_head_logits_processor(
            engine,
            logits,
            labels[None],
            torch.ones_like(labels)[None],  # verl reads its temperatures, and only integers have values here.
            calculate_entropy=with_entropy,
            **dict.fromkeys(("calculate_sum_pi_squared", "distillation_use_topk", "distillation_only"), False),
            **dict.fromkeys(("logits_processor_func", "batch", "data_format")),
        )
        return sum(result.sum() for result in results.values())

    def peak_of(loss: Callable[[], Tensor]) -> int:
        hidden.grad = None
        before = MEMORY.allocated
        torch.cuda.reset_peak_memory_stats()
        loss().backward()
        return MEMORY.peak - before

    own = peak_of(ours)
    print(f"{TOKENS:,} tokens, vocabulary {VOCABULARY:,}, hidden {HIDDEN:,}, bf16. Counted peaks, beyond the inputs:")
    print(f"ours, with entropy: {own / 2**30:.2f} GiB")
    for with_entropy in (True, False):
        theirs = peak_of(partial(verls, with_entropy))
        name = "with entropy" if with_entropy else "without"
        print(f"verl's, {name}: {theirs / 2**30:.2f} GiB; ours is {own / theirs:.3f} of it")


class _NoLaunch:
    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return lambda *arguments, **options: None


if __name__ == "__main__":
    main()
