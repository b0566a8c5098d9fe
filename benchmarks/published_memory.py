"""The planner's memory for the 27B, beside the 174.12 GiB that Megatron-Bridge reports for it on 16 GB200."""

from mcore_qwen35.config.loading import validate_config
from mcore_qwen35.config.run import resolve_run
from mcore_qwen35.planning.auto import costs_for_any_sizes
from mcore_qwen35.planning.costs.shapes import Widths
from mcore_qwen35.planning.costs.workload import Rows
from mcore_qwen35.planning.planner import Planner

PUBLISHED_GIB, PUBLISHED_SECONDS = 174.12, 1.679
TOWER_PARAMETERS = 460_730_096
# As its recipe has it: no sequence parallelism, and gradients in bf16.
RUN = {
    "model": {"path": "qwen3.5-27b"},
    "cluster": {"world_size": 16, "device": "gb200"},
    "parallel": {"tensor_model_parallel_size": 2, "sequence_parallel": False},
    "data": {"seq_length": 4096},
    "train": {"micro_batch_size": 2, "global_batch_size": 32},
    "ddp": {"grad_reduce_in_fp32": False},
}


def main() -> None:
    run = resolve_run(validate_config(RUN))
    costs = costs_for_any_sizes(None, run.config.cluster.device, Rows())(run)
    predicted, model, work = Planner(run, costs).predict(run.placement.layout, "last"), run.architecture, costs.work
    (rank,), width, loss = predicted.ranks, Widths.of(model), costs.parts["both_losses"]
    ours = {
        "Weights": rank.weights,
        "Gradients": rank.gradients,
        "Optimizer": rank.optimizer,
        "Activations": rank.activations,
    }
    # What Megatron's own modules keep and ours don't, in bytes for each token. It is read from their source.
    logits = (4 + 4 + 2) * model.vocab_size  # each loss's softmax in fp32, and one's logits in bf16
    in_gdn = 2 * (2 * width.gdn_keys + 2 * width.gdn_values)  # queries and keys, the gate, and the norm before it
    theirs = {
        "Full logits, in place of the fused loss": logits * work.tokens / work.tp - loss.kept - loss.workspace,
        "Megatron's GDN": in_gdn * work.tokens / work.tp * model.layer_types.count("linear_attention"),
        "The frozen vision tower": 2 * TOWER_PARAMETERS / work.tp,
    }
    explained = rank.memory_bytes + sum(theirs.values())
    rows = ours | {"Our estimate": rank.memory_bytes} | theirs | {"Unexplained": PUBLISHED_GIB * 2**30 - explained}
    for name, size in rows.items():
        print(f"{name:42}{size / 2**30:7.1f} GiB")
    print(f"{'Published':42}{PUBLISHED_GIB:7.1f} GiB")
    print(f"A step is estimated at {predicted.step_seconds:.2f} s; theirs took {PUBLISHED_SECONDS} s.")


if __name__ == "__main__":
    main()
