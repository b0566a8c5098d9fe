"""The kernels that the host launches for a block. Where launching them takes longer than running them, the GPU idles.

The table is for layers without our fused kernels, like those of the published steps that the constants are fitted to.
`python -m benchmarks.launch_counts` counts ours, which launch fewer. The split of a layer into blocks is estimated.
"""

from typing import NamedTuple

from mcore_qwen35.model.architecture.shapes import Block, Widths, linears
from mcore_qwen35.planner.costs.constants import Constants
from mcore_qwen35.planner.costs.options import Options
from mcore_qwen35.planner.costs.workload import Workload


class Launches(NamedTuple):
    forward: float
    backward: float


_WHOLE_BLOCKS = {"gdn": Launches(26, 72), "attention": Launches(15, 45), "mlp": Launches(4, 9), "join": Launches(6, 12)}
_ROUTER = Launches(10, 28)
_SHARED_EXPERT = Launches(7, 18)
_ROUTED_EXPERTS = Launches(12, 25)  # with the flex dispatcher
_MORE_FOR_ALLTOALL = Launches(6, 8)
_GRAPH = Launches(3, 3)  # the replay, and the copies into and out of its buffers
_EXPERT_GEMMS = Launches(2, 4)  # Transformer Engine launches these for each expert, from a loop in C++.
_FP8_CAST_LAUNCHES = {None: 0, "block": 1, "tensor": 3}  # A tensor's scale takes two more.


def total(counts: list[Launches]) -> Launches:
    return Launches(sum(count.forward for count in counts), sum(count.backward for count in counts))


def block_launches(work: Workload, block: Block, options: Options, constants: Constants, in_mtp: bool) -> Launches:
    """Returns a block's launches, in units of one that Python makes."""
    graphed = () if in_mtp else options.graphed_modules
    dense_linears = sum(linear.target != "experts" for linear in linears(work.model, block))
    casts = _FP8_CAST_LAUNCHES[work.fp8_scaling] * constants.bare_launch_share
    dense_casts = Launches(dense_linears * casts, dense_linears * casts)
    experts = work.model.experts
    if block != "mlp" or not experts:
        is_graphed = ("mlp" if block == "mlp" else "attn") in graphed
        is_graphed = is_graphed and not (block == "attention" and work.packing)
        return _GRAPH if is_graphed else total([_WHOLE_BLOCKS[block], dense_casts])

    counts = [_ROUTED_EXPERTS]
    if "moe_router" in graphed:
        counts.append(_GRAPH)
    elif Widths.of(work.model).mlp:
        counts += [_ROUTER, _SHARED_EXPERT, dense_casts]
    else:
        counts.append(_ROUTER)
    if not work.uses_flex_dispatcher:
        counts.append(_MORE_FOR_ALLTOALL)
    if work.backend != "torch":
        local_experts = experts.num_experts / work.ep
        of_one_expert = (gemms * constants.bare_launch_share + 2 * casts for gemms in _EXPERT_GEMMS)
        counts.append(Launches(*(local_experts * launches for launches in of_one_expert)))
    return total(counts)
