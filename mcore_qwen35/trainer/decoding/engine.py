"""One rank's part in decoding: its stages, and the fixed order in which it runs them.

A round passes through *phases*: the stages, and then the drafter. Group g is in phase p at the ticks g + p, modulo the
period, and every rank works through its phases tick by tick. A phase reads only what an earlier one sent, and no send
waits, so no rank waits for ever. With several groups, all stages and the drafter have work in the same tick.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence
from itertools import count
from typing import Any

import torch

from mcore_qwen35.bridge.bridge import Bridge
from mcore_qwen35.bridge.initial import InitialWeights
from mcore_qwen35.layout.placement import HIDDEN
from mcore_qwen35.model.cached.layers import bypass_autograd
from mcore_qwen35.model.cached.rounds import Outcome, Round
from mcore_qwen35.trainer.config.decoding import Decoding
from mcore_qwen35.trainer.decoding.drafts import DraftPicker
from mcore_qwen35.trainer.decoding.messenger import StageMessenger
from mcore_qwen35.trainer.decoding.scheduler import Generation, Request, Scheduler
from mcore_qwen35.trainer.decoding.target import TargetStage
from mcore_qwen35.trainer.groups import create_groups
from mcore_qwen35.trainer.megatron_config import transformer_config


class Engine:
    def __init__(self, job: Decoding, weights: InitialWeights, device: torch.device) -> None:
        self.job, self.device, self.messenger = job, device, StageMessenger(job)
        create_groups(job.run)
        bridge = Bridge(job.run.description, transformer_config(job.run, "torch", device.type))
        self.stages = [chunk.eval().requires_grad_(False) for chunk in bridge.get_model()]
        with contextlib.closing(weights):
            bridge.load_weights(self.stages, weights)
        for stage in self.stages:
            bypass_autograd(stage, job.run.architecture.rms_norm_eps)
        torch.cuda.empty_cache()

    @property
    def leads(self) -> bool:
        """Returns whether this is the rank that reports for its copy of the model."""
        return self.messenger.stage_rank == 0 and any(stage.plan.embeds_input for stage in self.stages)

    @torch.inference_mode()
    def decode(
        self,
        requests: Sequence[Request],
        drafts: int,
        stop_tokens: Collection[int],
        finished: Callable[[Generation], None] = lambda generation: None,
    ) -> list[Generation]:
        """Every rank is given all the requests. One that leads reports and returns those of its copy of the model."""
        own = requests[self.messenger.replica :: self.job.replicas]
        flight = _PipelinedPass(self, own, drafts, stop_tokens, finished if self.leads else lambda generation: None)
        flight.run()
        return flight.scheduler.generations if self.leads else []


class _PipelinedPass:
    """A phase receives on the channel of its own number. Where its group has no more work, it passes None on."""

    def __init__(
        self,
        engine: Engine,
        requests: Sequence[Request],
        drafts: int,
        stop_tokens: Collection[int],
        finished: Callable[[Generation], None],
    ) -> None:
        job, self.messenger = engine.job, engine.messenger
        self.plans, self.sampling = job.run.placement.stages, job.sampling
        drafting = [plan for plan in self.plans if plan.has_drafter and drafts]
        self.ranks = [plan.pp_rank for plan in (*self.plans, *drafting)]  # of each phase
        # A drafter on the rank that verifies follows it within the tick.
        own_tick = bool(drafting) and self.ranks[-1] != self.ranks[-2]
        self.period = len(self.plans) + own_tick
        self.groups = job.run.sizes.pp + own_tick if job.section.overlap else 1
        self.scheduler = Scheduler(job, requests, self.groups, drafts, stop_tokens, finished)
        where = self.scheduler.slots, engine.device
        self.targets = {stage.plan.index: TargetStage(stage, *where, requests) for stage in engine.stages}
        self.holder = next((stage for stage in engine.stages if stage.plan in drafting), None)
        self.drafter = self.holder and self.holder.drafter and self.holder.drafter.proposer(self.holder, *where)
        self.draft_temperature = job.sampling.temperature * job.samples_drafts
        self.seen: dict[int, Any] = {}  # by group: the round and states that reached the drafter's stage

    def run(self) -> None:
        own = [phase for phase, rank in enumerate(self.ranks) if rank == self.messenger.pp_rank]
        live = dict.fromkeys((phase, group) for phase in own for group in range(self.groups))
        for tick in count():
            for phase in own:
                number, group = divmod(tick - min(phase, self.period - 1), self.period)
                if number >= 0 and (phase, group) in live:
                    is_first = phase == number == 0
                    message = self._work(
                        phase, group, None if is_first else self.messenger.receive(self.ranks[phase - 1], phase)
                    )
                    following = (phase + 1) % len(self.ranks)
                    if message is not None or following:
                        self.messenger.send(message, self.ranks[following], following, group)
                    if message is None:
                        del live[phase, group]
            if not live:
                return self.messenger.flush()

    def _work(self, phase: int, group: int, message: Any) -> Any:
        if phase == 0:
            message = (work := self.scheduler.next_round(group, message)) and (work, {})
        if message is None:
            return None
        return self._stage(phase, *message) if phase < len(self.plans) else self._draft(group, message)

    def _stage(self, index: int, work: Round, received: dict[str, torch.Tensor]) -> Any:
        plan, states = self.plans[index], self.targets[index](work, received)
        if plan.has_drafter and self.drafter:
            self.seen[work.group] = work, states
        if not plan.has_loss:
            return work, {name: states[name] for name in (plan.sends if work.drafts else [HIDDEN])}
        verdicts = self.messenger.agreed(self.targets[index].verify(work, states[HIDDEN], self.sampling))
        return verdicts if work.drafts else Outcome(verdicts, [[] for _ in verdicts])

    def _draft(self, group: int, verdicts: Any) -> Outcome:
        assert self.drafter and self.holder
        work, states = self.seen.pop(group)
        pick = DraftPicker(self.holder, work.draws, self.draft_temperature)
        return Outcome(verdicts, self.messenger.agreed(self.drafter.propose(work, states, verdicts, pick)), pick.states)
