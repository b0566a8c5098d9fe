"""A real stage that holds one part of the model, with random weights and inputs."""

from dataclasses import replace
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from torch import Tensor

from mcore_qwen35.bridge.bridge import Bridge
from mcore_qwen35.layout import Layout, Placement, StagePlan
from mcore_qwen35.model.microbatch import IGNORE, MicroBatch
from mcore_qwen35.model.specs import ModelSpec, describe_model
from mcore_qwen35.pipeline.objective import LossAccumulator
from mcore_qwen35.planner.costs.parts import Part
from mcore_qwen35.planner.costs.workload import Workload
from mcore_qwen35.planner.profiling.memory import counting_bytes
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.megatron_config import attention_kernel_of
from mcore_qwen35.trainer.runtime.clock import Clock
from mcore_qwen35.trainer.settings import megatron_settings

_NO_MLP = {"pre_mlp_layernorm": IdentityOp, "mlp": IdentityOp, "mlp_bda": IdentityFuncOp}
_NO_MIXER = {"self_attention": IdentityOp, "self_attn_bda": IdentityFuncOp}


def _with_one_layer(run: Run, work: Workload, part: Part) -> Run:
    kind = "linear_attention" if part == "gdn" else "full_attention"
    model = run.architecture.model_copy(update={"layer_types": (kind,), "tie_word_embeddings": False})
    placement = Placement(Layout.even(1, 1, work.mtp_steps > 0), False, work.frozen_trunk, "last", work.mtp_steps)
    return replace(
        run, architecture=model, placement=placement, drafter=run.drafter if placement.has_mtp else None, vision=None
    )


def _plan(run: Run, part: Part) -> StagePlan:
    """Returns a stage of the layout that gives each part its own."""
    layout = Layout.parse("E|t|m|L" if run.placement.has_mtp else "E|t|L")
    last, own = (replace(run.placement, layout=layout, mtp_loss_stage=stage).stages for stage in ("last", "mtp"))
    if part == "mtp_loss":
        plan = replace(own[2], has_mtp=False, receives=last[2].sends, returns_gradient=True)
    else:
        plan = {"embedding": last[0], "mtp": last[2], "both_losses": last[-1], "lm_loss": own[-1]}.get(part, last[1])
    return replace(plan, pp_rank=0, has_final_norm=False)


def _half_a_layer(spec: ModelSpec, part: Part) -> ModelSpec:
    (layer,) = spec.layers
    submodules = replace(layer.submodules, **(_NO_MIXER if part == "mlp" else _NO_MLP))
    return replace(spec, layers=(replace(layer, submodules=submodules),))


def random_inputs(bridge: Bridge, work: Workload) -> MicroBatch:
    generator, shape = torch.Generator().manual_seed(0), (work.micro_batch, work.seq_length)
    tokens = torch.randint(work.model.vocab_size, shape, generator=generator)
    labels = tokens.where(torch.rand(shape, generator=generator) < work.rows.supervised, IGNORE)
    count, rest = divmod(work.seq_length, work.context)
    lengths = [[(work.seq_length - rest) // count] * count + [rest] * (rest > 0)] * work.micro_batch
    return bridge.make_microbatch(tokens, labels, lengths, packed=work.packing)


class Probe:
    def __init__(self, run: Run, work: Workload, part: Part, device: torch.device) -> None:
        run, self.device = _with_one_layer(run, work, part), device
        self.settings, self.work = megatron_settings(run, device.type), work
        config, spec = self.settings.transformer, describe_model(run.architecture, self.settings.backend)
        attention_kernel_of(run, config, device)
        bridge = Bridge(run.description, config)
        self.stage, self.inputs = (
            bridge.build_chunk(_plan(run, part), _half_a_layer(spec, part)),
            random_inputs(bridge, work),
        )
        for parameter in self.stage.parameters():
            parameter.data.normal_(std=config.init_method_std)
        self.trained = sum(parameter.numel() for parameter in self.stage.parameters() if parameter.requires_grad)
        self.chunk: Any = DistributedDataParallel(config, self.settings.ddp, self.stage)
        self._accumulator = LossAccumulator(
            [1.0] * (1 + work.mtp_steps), torch.zeros(1 + work.mtp_steps, device=self.device), in_place=True
        )

    def _states(self, names: tuple[str, ...]) -> Tensor | None:
        seq, work = self.inputs.tokens.shape[1] * self.work.own_tokens // self.work.tokens, self.work
        shape = (len(names) * seq, len(self.inputs.tokens), work.model.hidden_size)
        return torch.randn(shape, dtype=getattr(torch, work.dtype), device=self.device) if names else None

    def _forward(self, received: Tensor | None) -> Tensor:
        self.stage.set_input_tensor([None if received is None else received.requires_grad_()])
        return self.chunk(microbatch=self.inputs, accumulator=self._accumulator)

    def seconds(self) -> tuple[float, float]:
        """Times the forward and the backward pass."""
        clock, received, gradient = (
            Clock(self.device),
            *map(self._states, (self.stage.plan.receives, self.stage.plan.sends)),
        )
        start, output, turn = clock.mark(), self._forward(received), clock.mark()
        if output.requires_grad:
            output.backward(gradient)
        start, turn, end = clock.seconds([start, turn, clock.mark()])
        return turn - start, end - turn

    def bytes(self) -> tuple[float, float]:
        """Returns the bytes that are kept, and the workspace."""
        plan = self.stage.plan
        with counting_bytes(self.device) as count:
            received = self._states(plan.receives)
            output = self._forward(received)
            kept = count.now - output.untyped_storage().nbytes() if output.requires_grad or plan.has_loss else 0
            if output.requires_grad:
                output.backward(self._states(plan.sends))
            return kept, count.peak - kept
