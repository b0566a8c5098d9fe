"""A real stage that holds one part of the model, with random weights and inputs."""

from dataclasses import replace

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
    has_mtp = work.mtp_steps > 0
    placement = Placement(Layout.even(1, 1, has_mtp), False, work.frozen_trunk, "last", work.mtp_steps)
    drafter = run.drafter if placement.has_mtp else None
    return replace(run, architecture=model, placement=placement, drafter=drafter, vision=None)


def _stage_of(part: Part, placement: Placement) -> StagePlan:
    """Returns the part's stage in a layout that gives each part its own."""
    layout = Layout.parse("E|t|m|L" if placement.has_mtp else "E|t|L")
    with_loss_on_last = replace(placement, layout=layout, mtp_loss_stage="last").stages
    with_loss_on_mtp = replace(placement, layout=layout, mtp_loss_stage="mtp").stages
    if part == "embedding":
        plan = with_loss_on_last[0]
    elif part == "mtp":
        plan = with_loss_on_last[2]
    elif part == "both_losses":
        plan = with_loss_on_last[-1]
    elif part == "lm_loss":
        plan = with_loss_on_mtp[-1]
    elif part == "mtp_loss":  # `m` without the head, whose outputs it receives instead
        plan = replace(with_loss_on_mtp[2], has_mtp=False, receives=with_loss_on_last[2].sends, returns_gradient=True)
    else:
        plan = with_loss_on_last[1]
    return replace(plan, pp_rank=0, has_final_norm=False)


def _half_a_layer(spec: ModelSpec, part: Part) -> ModelSpec:
    (layer,) = spec.layers
    identities = _NO_MIXER if part == "mlp" else _NO_MLP
    submodules = replace(layer.submodules, **identities)
    return replace(spec, layers=(replace(layer, submodules=submodules),))


def random_inputs(bridge: Bridge, work: Workload) -> MicroBatch:
    """Returns a micro-batch with the workload's supervised share and length of documents."""
    generator = torch.Generator().manual_seed(0)
    shape = (work.micro_batch, work.seq_length)
    tokens = torch.randint(work.model.vocab_size, shape, generator=generator)
    is_supervised = torch.rand(shape, generator=generator) < work.rows.supervised
    labels = tokens.where(is_supervised, IGNORE)
    whole_documents, rest = divmod(work.seq_length, work.context)
    lengths = [work.context] * whole_documents
    if rest:
        lengths.append(rest)
    return bridge.make_microbatch(tokens, labels, [lengths] * work.micro_batch, packed=work.packing)


class Probe:
    """One part of the run's model, built and ready to be timed.

    Attributes:
        stage: The chunk that holds the part.
        ddp: The same chunk inside Megatron's DDP.
        trained: Its number of trainable parameters.
    """

    def __init__(self, run: Run, work: Workload, part: Part, device: torch.device) -> None:
        run = _with_one_layer(run, work, part)
        self.device = device
        self.work = work
        self.settings = megatron_settings(run, device.type)
        config = self.settings.transformer
        spec = describe_model(run.architecture, self.settings.backend)
        attention_kernel_of(run, config, device)
        bridge = Bridge(run.description, config)
        self.stage = bridge.build_chunk(_stage_of(part, run.placement), _half_a_layer(spec, part))
        self.inputs = random_inputs(bridge, work)
        for parameter in self.stage.parameters():
            parameter.data.normal_(std=config.init_method_std)
        self.trained = sum(parameter.numel() for parameter in self.stage.parameters() if parameter.requires_grad)
        self.ddp = DistributedDataParallel(config, self.settings.ddp, self.stage)
        losses = 1 + work.mtp_steps
        self._accumulator = LossAccumulator([1.0] * losses, torch.zeros(losses, device=self.device), in_place=True)

    def _random_states(self, names: tuple[str, ...]) -> Tensor | None:
        """Returns what crosses a stage's boundary: one hidden state for each name."""
        if not names:
            return None
        work = self.work
        batch, tokens = self.inputs.tokens.shape
        own_tokens = tokens * work.own_tokens // work.tokens
        shape = (len(names) * own_tokens, batch, work.model.hidden_size)
        return torch.randn(shape, dtype=getattr(torch, work.dtype), device=self.device)

    def _forward(self, received: Tensor | None) -> Tensor:
        if received is not None:
            received.requires_grad_()
        self.stage.set_input_tensor([received])
        return self.ddp(microbatch=self.inputs, accumulator=self._accumulator)

    def seconds(self) -> tuple[float, float]:
        """Times the forward and the backward pass."""
        clock = Clock(self.device)
        received = self._random_states(self.stage.plan.receives)
        gradient = self._random_states(self.stage.plan.sends)
        marks = [clock.mark()]
        output = self._forward(received)
        marks.append(clock.mark())
        if output.requires_grad:
            output.backward(gradient)
        marks.append(clock.mark())
        start, forward_end, backward_end = clock.seconds(marks)
        return forward_end - start, backward_end - forward_end

    def bytes(self) -> tuple[float, float]:
        """Returns the bytes that are kept, and the workspace."""
        plan = self.stage.plan
        with counting_bytes(self.device) as count:
            received = self._random_states(plan.receives)
            output = self._forward(received)
            kept = 0
            if output.requires_grad or plan.has_loss:
                kept = count.now - output.untyped_storage().nbytes()
            if output.requires_grad:
                output.backward(self._random_states(plan.sends))
            return kept, count.peak - kept
