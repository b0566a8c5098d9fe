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
from mcore_qwen35.model.cached.rounds import Outcome, Round, Verdict
from mcore_qwen35.trainer.config.decoding import Decoding
from mcore_qwen35.trainer.decoding.messenger import StageMessenger
from mcore_qwen35.trainer.decoding.sampling import DraftPicker
from mcore_qwen35.trainer.decoding.scheduler import Generation, Request, Scheduler
from mcore_qwen35.trainer.decoding.target import TargetStage
from mcore_qwen35.trainer.groups import create_groups
from mcore_qwen35.trainer.megatron_config import transformer_config


class Engine:
    """Builds and loads this rank's stages, and decodes requests with them."""

    def __init__(self, job: Decoding, weights: InitialWeights, device: torch.device) -> None:
        self.job = job
        self.device = device
        timeout_minutes = job.run.config.cluster.distributed_timeout_minutes
        self.messenger = StageMessenger(job.run.sizes, job.stage_ranks, timeout_minutes)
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
        """Decodes the requests to their ends. Every rank must call it.

        Args:
            requests: All of them, on every rank. The copies of the model share them out.
            drafts: Tokens to draft in a round; 0 for none.
            stop_tokens: Those that end a row.
            finished: Is called with each generation as it ends, on the rank that `leads`.

        Returns:
            On a rank that leads, the generations of its copy of the model. Elsewhere, none.
        """
        own = requests[self.messenger.replica :: self.job.replicas]
        report = finished if self.leads else lambda generation: None
        pipelined = _PipelinedPass(self, own, drafts, stop_tokens, report)
        pipelined.run()
        return pipelined.scheduler.generations if self.leads else []


class _PipelinedPass:
    """A phase receives on the channel of its own number. Where its group has no more work, it passes None on.

    A stage receives a round and its states, the drafter the verdicts, and the first phase the last round's outcome.
    """

    def __init__(
        self,
        engine: Engine,
        requests: Sequence[Request],
        drafts: int,
        stop_tokens: Collection[int],
        finished: Callable[[Generation], None],
    ) -> None:
        job = engine.job
        self.messenger = engine.messenger
        self.sampling = job.sampling
        self.draft_temperature = job.sampling.temperature if job.samples_drafts else 0.0
        self.plans = job.run.placement.stages
        drafting = [plan for plan in self.plans if plan.has_drafter and drafts]
        self.ranks = [plan.pp_rank for plan in (*self.plans, *drafting)]  # of each phase

        # A drafter on the rank that verifies follows it within the tick. On another rank, it has a tick of its own.
        drafter_ticks = 1 if drafting and self.ranks[-1] != self.ranks[-2] else 0
        self.period = len(self.plans) + drafter_ticks
        self.groups = job.run.sizes.pp + drafter_ticks if job.section.overlap else 1
        self.scheduler = Scheduler(
            requests,
            section=job.section,
            sampling=job.sampling,
            context=job.context,
            groups=self.groups,
            drafts=drafts,
            samples_drafts=job.samples_drafts,
            stop_tokens=stop_tokens,
            finished=finished,
        )

        slots = self.scheduler.slots
        self.targets = {stage.plan.index: TargetStage(stage, slots, engine.device, requests) for stage in engine.stages}
        self.drafter_stage = next((stage for stage in engine.stages if stage.plan in drafting), None)
        self.proposer = None
        if self.drafter_stage and self.drafter_stage.drafter:
            self.proposer = self.drafter_stage.drafter.proposer(self.drafter_stage, slots, engine.device)
        # By group: the round and states that reached the drafter's stage, kept until their verdicts come.
        self.to_draft: dict[int, tuple[Round, dict[str, torch.Tensor]]] = {}

    def run(self) -> None:
        own_phases = [phase for phase, rank in enumerate(self.ranks) if rank == self.messenger.pp_rank]
        live = {(phase, group) for phase in own_phases for group in range(self.groups)}
        for tick in count():
            for phase in own_phases:
                first_tick = min(phase, self.period - 1)  # A drafter may share the last stage's tick.
                round_number, group = divmod(tick - first_tick, self.period)
                if round_number < 0 or (phase, group) not in live:
                    continue
                goes_on = self._step(phase, group, round_number)
                if not goes_on:
                    live.remove((phase, group))
            if not live:
                break
        self.messenger.flush()

    def _step(self, phase: int, group: int, round_number: int) -> bool:
        """Receives, works and sends. Returns whether the group had work."""
        starts_the_group = phase == 0 and round_number == 0
        received = None if starts_the_group else self.messenger.receive(self.ranks[phase - 1], phase)
        message = self._work(phase, group, received)
        following = (phase + 1) % len(self.ranks)
        if message is not None or following != 0:  # The first phase sent the None, and doesn't wait for it.
            self.messenger.send(message, self.ranks[following], following, group)
        return message is not None

    def _work(self, phase: int, group: int, message: Any) -> Any:
        if phase == 0:
            work = self.scheduler.next_round(group, message)
            return None if work is None else self._stage(0, work, {})
        if message is None:
            return None
        if phase == len(self.plans):
            return self._draft(group, message)
        work, states = message
        return self._stage(phase, work, states)

    def _stage(self, index: int, work: Round, received: dict[str, torch.Tensor]) -> Any:
        plan = self.plans[index]
        target = self.targets[index]
        states = target(work, received)
        if plan.has_drafter and self.proposer:
            self.to_draft[work.group] = (work, states)
        if not plan.has_loss:
            names = plan.sends if work.drafts else [HIDDEN]
            return work, {name: states[name] for name in names}
        verdicts = self.messenger.agreed(target.verify(work, states[HIDDEN], self.sampling))
        if work.drafts:
            return verdicts
        return Outcome(verdicts, drafts=[[] for _ in verdicts])

    def _draft(self, group: int, verdicts: list[Verdict]) -> Outcome:
        assert self.proposer and self.drafter_stage
        work, states = self.to_draft.pop(group)
        pick = DraftPicker(self.drafter_stage, work.draws, self.draft_temperature)
        drafts = self.proposer.propose(work, states, verdicts, pick)
        return Outcome(verdicts, self.messenger.agreed(drafts), pick.draft_states)
