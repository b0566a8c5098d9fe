"""The 27B's peak memory, rehearsed, beside the 174.12 GiB that Megatron-Bridge reports for it on 16 GB200.

Run it with the Python of `scripts/environment te-0.21.0`.
"""

from harness.jobs_397b import rehearse_ours
from harness.stock_rehearsal import rehearse_stock

PUBLISHED_GIB = 174.12
# As its recipe has it: no sequence parallelism, no packing, no fused RoPE, and gradients in bf16.
RUN = {
    "model": {"path": "qwen3.5-27b"},
    "cluster": {"world_size": 16, "device": "gb200"},
    "parallel": {"tensor_model_parallel_size": 2, "sequence_parallel": False},
    "data": {"seq_length": 4096, "packing": False},
    "train": {"micro_batch_size": 2, "global_batch_size": 32},
    "megatron": {"apply_rope_fusion": False},
    "ddp": {"grad_reduce_in_fp32": False, "overlap_grad_reduce": False},
}


def main() -> None:
    (ours,) = rehearse_ours(RUN, [0])
    rows = {
        "Published, measured": PUBLISHED_GIB * 2**30,
        "Megatron's GPTModel, rehearsed": rehearse_stock(RUN, 0)["peak_bytes"],
        "Ours, rehearsed": ours["peak_bytes"],
        "Ours, by plan": ours["planned_bytes"],
    }
    for name, size in rows.items():
        print(f"{name:34}{size / 2**30:7.1f} GiB{size / 2**30 / PUBLISHED_GIB - 1:+8.1%}")


if __name__ == "__main__":
    main()
