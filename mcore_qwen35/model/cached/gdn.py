"""GDN from a saved state, whose size doesn't depend on the context. Drafts change it only once they are accepted."""

from functools import partial

import torch
from torch import Tensor

from mcore_qwen35.kernels.causal_conv import conv_after
from mcore_qwen35.kernels.delta_rule import delta_rule
from mcore_qwen35.kernels.delta_step import Writes, commit, look_ahead
from mcore_qwen35.model.cached.batch import Batch, Span
from mcore_qwen35.model.cached.rounds import Round
from mcore_qwen35.model.gdn import GatedDeltaNet


class CachedGdn:
    def __init__(self, gdn: GatedDeltaNet, slots: int) -> None:
        config = gdn.config
        self._gdn = gdn
        self._taps = gdn.conv1d.weight[:, 0].T.contiguous()
        self._recent = self._taps.new_zeros(slots, len(self._taps) - 1, self._taps.shape[1])  # the convolution's inputs
        self._state = gdn.A_log.new_zeros(
            slots, len(gdn.A_log), config.linear_key_head_dim, config.linear_value_head_dim
        )
        self._tentative: dict[int, tuple[slice, Tensor, Writes]] = {}  # by group

    def settle(self, work: Round) -> None:
        """Commits the accepted tokens of the group's last round, before this round's blocks run."""
        if work.kept:
            slots, window, writes = self._tentative.pop(work.group)
            kept = torch.tensor(work.kept, device=window.device)
            commit(self._state[slots], writes, kept)
            # Each row's convolution goes on from the inputs that end at its last kept token.
            candidates = window.unfold(1, self._recent.shape[1], 1)
            rows = torch.arange(len(kept), device=kept.device)
            self._recent[slots] = candidates[rows, kept].mT
        for move in work.moves:
            self._copy(move.source, move.target)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        qkv, gate, beta, alpha = self._gdn.project(hidden)
        mixed = batch.by_block(partial(self._mix, batch.group), qkv, beta, alpha)
        output, _ = self._gdn.project_back(mixed, gate)
        return output

    def _mix(self, group: int, span: Span, qkv: Tensor, beta: Tensor, alpha: Tensor) -> Tensor:
        block = span.block
        recent = self._recent[block.slots]
        state = self._state[block.slots]
        if block.source is not None:
            self._copy(block.source, block.slot)
        elif not block.is_tentative:
            recent.zero_()
            state.zero_()
        window = torch.cat([recent, qkv], dim=1)
        convolved = conv_after(window, self._taps)
        inputs = self._gdn.rule_inputs(convolved.transpose(0, 1), beta.transpose(0, 1), alpha.transpose(0, 1))
        if block.is_tentative:
            output, writes = look_ahead(*inputs, state)
            self._tentative[group] = (block.slots, window, writes)
        else:
            output = delta_rule(*inputs, state=state)
            recent.copy_(window[:, block.width :])
        return output.transpose(0, 1)

    def _copy(self, source: int, target: int) -> None:
        if source != target:
            self._recent[target] = self._recent[source]
            self._state[target] = self._state[source]
