"""The comparison of the delta rule under CP, where other kernels pass its state from rank to rank.

Every rank makes the whole sequence from one seed, so the reference needs no collective. The reference runs on one key
head and its value heads. The kernel gets copies of those, as many as the job has heads and rows.

Each copy's values are multiplied by a different factor, which multiplies its output too. So a kernel that swaps two
copies' states fails the comparison.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.kernels import flash_linear, reference
from mcore_qwen35.kernels.gdn_heads import RuleInputs
from mcore_qwen35.model.kernel_check.cases import KernelSetup
from mcore_qwen35.model.kernel_check.comparison import Comparison

_TOKENS_OF_A_RANK = 80  # They cross the edge of a chunk of 64.


def delta_rule_across_ranks(setup: KernelSetup, group: dist.ProcessGroup) -> Comparison:
    """Returns the comparison of this rank's run of the tokens. All ranks of the CP `group` must make it together."""
    length = min(_TOKENS_OF_A_RANK, setup.seq_length // group.size())
    whole = _whole_sequence(setup, length * group.size())
    rank = group.rank()
    own_inputs = {name: tensor.split(length)[rank] for name, tensor in whole.items()}
    rows = 1 if setup.packed else setup.micro_batch
    key_heads = setup.model.linear_num_key_heads // setup.tp
    factors = _factors_of_copies(rows, key_heads, whole["v"].shape[2]).to(setup.device)

    def repeated(tensor: Tensor) -> Tensor:
        # In fp32, so that summing the copies' gradients adds no rounding of its own.
        for_all_heads = torch.cat([tensor.float()] * key_heads, dim=2)
        return torch.cat([for_all_heads] * rows, dim=1).to(tensor.dtype)

    def kernel(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        q, k = (F.normalize(x.float(), dim=-1).to(x.dtype) for x in (q, k))
        values = (repeated(v.float()) * factors).to(v.dtype)
        inputs = RuleInputs(repeated(q), repeated(k), values, repeated(log_decay), repeated(beta))
        return flash_linear.delta_rule_across_ranks(inputs, group)

    def plain(*own_tensors: Tensor) -> Tensor:
        inputs = []
        for tensor, own_tensor in zip(whole.values(), own_tensors, strict=True):
            runs = list(tensor.float().split(length))
            runs[rank] = own_tensor
            inputs.append(torch.cat(runs))
        q, k, v, log_decay, beta = inputs
        outputs = reference.delta_rule(q, k, v, log_decay, beta).unflatten(0, (group.size(), length))
        # Each rank's output gets the same gradient, so these inputs get the gradient of the sum of all outputs.
        summed = outputs.sum(0)
        return repeated(outputs[rank].detach() + (summed - summed.detach())) * factors

    return Comparison("flash-linear-attention's", kernel, plain, own_inputs)


def _factors_of_copies(rows: int, key_heads: int, heads_per_key: int) -> Tensor:
    """Returns [rows, value heads, 1] factors. Neighbouring copies have opposite signs."""
    factors = torch.linspace(1, 2, rows * key_heads)
    factors[1::2] *= -1
    return factors.view(rows, key_heads, 1).repeat_interleave(heads_per_key, dim=1)


def _whole_sequence(setup: KernelSetup, length: int) -> dict[str, Tensor]:
    """Returns the [seq, 1, heads, ...] inputs of one key head and its value heads."""
    model = setup.model
    value_heads = model.linear_num_value_heads // model.linear_num_key_heads
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int, dtype: torch.dtype = setup.dtype) -> Tensor:
        return torch.randn(length, 1, *shape, generator=generator).to(setup.device, dtype)

    # The first head forgets slowly, so that its state outlasts a rank's whole run.
    rates = torch.logspace(-2, 0, value_heads).to(setup.device)
    return {
        "q": noise(1, model.linear_key_head_dim),
        "k": noise(1, model.linear_key_head_dim),
        "v": noise(value_heads, model.linear_value_head_dim),
        "the decay": -noise(value_heads, dtype=torch.float32).sigmoid() * rates,
        "beta": noise(value_heads).sigmoid(),
    }
