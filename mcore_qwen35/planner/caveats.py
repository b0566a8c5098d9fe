"""What a run asks for that a plan leaves out or only approximates."""

from mcore_qwen35.planner.costs.measurements import Measurements, has_own_links
from mcore_qwen35.planner.costs.options import other_settings, read_options
from mcore_qwen35.planner.costs.parts import Costs
from mcore_qwen35.trainer.config.run import Run


def caveats(run: Run, costs: Costs) -> list[str]:
    options, lines = read_options(run.config), []
    unread = [
        key
        for key in other_settings(run.config)
        if (costs.source == "estimated" or key not in costs.work.settings)
        and key != "megatron.moe_token_dispatcher_type"
    ]
    if unread:
        lines.append(f"the plan takes no account of {', '.join(unread)}.")
    if modules := [name for name in options.selectively_recomputed if name == "core_attn"]:
        lines.append(f"the plan takes no account of recomputing {', '.join(modules)}.")
    if (options.recompute_granularity, options.recompute_method) == (
        "full",
        "uniform",
    ) and options.recompute_num_layers > 1:
        lines.append("megatron-core before 0.17 refuses a stage whose layers recompute_num_layers doesn't divide.")
    if options.overlap_moe_expert_parallel_comm and not costs.expert_exchange:
        lines.append("measured costs don't tell the experts' exchanges apart, so the plan hides none of them.")
    if options.offloaded_modules:
        lines.append("the plan takes the copies of offloaded activations to cost no time.")
    if options.optimizer == "muon":
        lines.append("the plan gives Muon the memory of an unsharded Adam, which is up to half more, and its time.")
    if options.optimizer_cpu_offload:
        lines.append("the time of optimizer_cpu_offload is rough: it takes a rank's host to move 50 GB/s.")
    if run.vision:
        lines.append(
            "the plan counts the vision tower's memory for one image of the largest size in each sequence, and not "
            "its time. The first stage may need fewer layers."
        )
    if run.standalone:
        lines.append(
            f"the {run.standalone.title} drafter's time and activations are rough: they are worked out from the sizes "
            "of its weights, never measured, and leave out its attention's time and any recomputation."
        )
    return [f"warning: {line}" for line in lines]


def link_caveats(run: Run, measured: Measurements) -> list[str]:
    if has_own_links(measured, run):
        return []
    device = run.config.cluster.device
    transfers = (
        f"estimated for {device.name}"
        if device
        else "taken to be as fast as between those"
        if measured.links
        else "taken to be free; cluster.device would give figures for them"
    )
    ranks = f"{measured.ranks} rank{'s' * (measured.ranks > 1)}"
    return [f"warning: the costs are from {ranks}, so transfers among {run.sizes.world} are {transfers}."]
