"""The Triton kernels that sort tokens by expert. They run one program a token, which is slow in the interpreter.

A token's row of `row_id_map` holds its places in the sorted tokens, then their experts, and last how many it has.
"""

import torch
from torch import Tensor

from mcore_qwen35.planner.virtual_gpu.stand_ins.arguments import refuse, require


def make_row_id_map(routing_map: Tensor, num_tokens: int, num_experts: int) -> Tensor:
    routed = routing_map.bool().view(num_tokens, num_experts)
    places_by_expert = routed.T.flatten().cumsum(0) - 1
    places = places_by_expert.view(num_experts, num_tokens).T.where(routed, -1)
    sorted_places, experts = places.sort(descending=True)
    num_routes = routed.sum(1, keepdim=True)
    return torch.cat([sorted_places, experts, num_routes], dim=1).int()


def _routes(row_id_map: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each route's token, its expert, and its place in the sorted tokens."""
    num_routes = row_id_map[:, -1:]
    is_used = torch.arange(num_experts) < num_routes
    tokens, slots = is_used.nonzero(as_tuple=True)
    experts = row_id_map[tokens, num_experts + slots].long()
    places = row_id_map[tokens, slots].long()
    return tokens, experts, places


def permute_with_mask_map(
    inp: Tensor,
    row_id_map: Tensor,
    probs: Tensor | None,
    scale: Tensor | None,
    pad_offsets: Tensor | None,
    num_tokens: int,
    num_experts: int,
    num_out_tokens: int,
    hidden_size: int,
    scale_hidden_dim: int | None,
) -> tuple[Tensor, None, Tensor | None]:
    """A route whose probability is zero is padding, and gets a row of zeros."""
    refuse(scale=scale, pad_offsets=pad_offsets, quantized_inp=not inp.is_floating_point())
    tokens, experts, places = _routes(row_id_map, num_experts)
    require(len(places) <= num_out_tokens, "The permutation writes past num_out_tokens")
    output = inp.new_full((num_out_tokens, hidden_size), torch.nan).index_copy_(0, places, inp[tokens])
    if probs is None:
        return output, None, None
    permuted = probs.new_full((num_out_tokens,), torch.nan).index_copy_(0, places, probs[tokens, experts])
    return output.masked_fill_(permuted[:, None] == 0, 0), None, permuted


def unpermute_with_mask_map(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None,
    permuted_probs: Tensor | None,
    pad_offsets: Tensor | None,
    num_tokens: int,
    num_experts: int,
    hidden_size: int,
) -> tuple[Tensor, Tensor | None]:
    refuse(merging_probs=merging_probs, pad_offsets=pad_offsets)
    tokens, experts, places = _routes(row_id_map, num_experts)
    sums = torch.zeros(num_tokens, hidden_size).index_add_(0, tokens, inp[places].float())
    output = sums.to(inp.dtype)
    if permuted_probs is None:
        return output, None
    probs = permuted_probs.new_zeros(num_tokens, num_experts)
    return output, probs.index_put_((tokens, experts), permuted_probs[places])


def make_chunk_sort_map(split_sizes: Tensor, sorted_indices: Tensor, num_tokens: int, num_splits: int) -> Tensor:
    """Returns each row's place once the chunks are in the order of `sorted_indices`. Rows past them stay."""
    num_left_over = num_tokens - int(split_sizes.sum())
    *chunks, left_over = torch.arange(num_tokens).split([*split_sizes.tolist(), num_left_over])
    sorted_chunks = [chunks[index] for index in sorted_indices.tolist()]
    return torch.cat([*sorted_chunks, left_over]).argsort().int()


def sort_chunks_by_map(
    inp: Tensor, row_id_map: Tensor, probs: Tensor | None, num_tokens: int, hidden_size: int, is_forward: bool
) -> tuple[Tensor, Tensor | None]:
    sources = row_id_map.argsort() if is_forward else row_id_map.long()
    output = inp[sources]
    sorted_probs = None if probs is None else probs[sources]
    return output, sorted_probs
