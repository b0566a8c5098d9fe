"""Each kernel's comparison, at the sizes that one rank of a job gives it.

A GPU kernel is compiled and tuned for the sizes of its first call. So on a GPU a kernel runs at the job's whole length,
and what is checked is what will train. Every kernel is causal, so the slow reference need only run on the first tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mcore_qwen35.kernels import (
    attention,
    causal_conv,
    cross_entropy,
    delta_rule,
    experts,
    flash_linear,
    fused,
    norm,
    reference,
)
from mcore_qwen35.kernels.documents import Documents
from mcore_qwen35.kernels.draft_attention import draft_attention
from mcore_qwen35.kernels.gdn_heads import GdnHeads, RuleInputs
from mcore_qwen35.kernels.log_probs import log_probs_and_entropy
from mcore_qwen35.model.architecture.language_model import Architecture
from mcore_qwen35.model.kernel_check import transformer_engine
from mcore_qwen35.model.kernel_check.comparison import Comparison
from mcore_qwen35.model.rope import rotary_angles

# The first, a middle and the last expert have no token.
_TOKENS_OF_EXPERTS = (0, 37, 1, 0, 130, 8, 0)
# The loss's own kernel sees only logits, so a narrow hidden state checks it as well as the model's would.
_LOSS_HIDDEN_SIZE = 64
_DRAFT_STEPS = 2
_CHECKED_ROWS = 2  # of an unpacked micro-batch. The delta rule's reference keeps a state for each token and head.


@dataclass(frozen=True)
class KernelSetup:
    """What decides which kernels a rank calls, and with which shapes."""

    model: Architecture
    device: torch.device
    dtype: torch.dtype
    seq_length: int
    micro_batch: int = 1
    packed: bool = True
    tp: int = 1
    cp: int = 1
    expert_tp: int = 1
    uses_flash_linear: bool = False
    uses_te_attention: bool = False
    uses_te_experts: bool = False
    # They make two documents: one that ends inside a chunk of 64, and one that carries its state over two edges.
    checked_tokens: int = 160


class _Inputs:
    """Seeded noise for the checked tokens, and the way to run a kernel on them at the job's length."""

    def __init__(self, setup: KernelSetup) -> None:
        self._setup = setup
        self._generator = torch.Generator().manual_seed(0)
        self._job_batch = 1 if setup.packed else setup.micro_batch
        self._job_length = setup.seq_length * (setup.micro_batch if setup.packed else 1)
        self._batch = min(_CHECKED_ROWS, self._job_batch)
        self.length = min(setup.checked_tokens, self._job_length)
        self._lengths = [self.length // 8, self.length - self.length // 8]
        self.documents = self._documents(self._lengths)

    def _documents(self, lengths: list[int]) -> Documents | None:
        if not self._setup.packed:
            return None
        return Documents.of([length for length in lengths if length], self._setup.device)

    def noise(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._setup.device, dtype or self._setup.dtype)

    def tokens(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Returns [seq, batch, *shape] noise."""
        return self.noise(self.length, self._batch, *shape, dtype=dtype)

    def at_job_length(self, kernel: Callable[..., Tensor], weights_at: tuple[int, ...] = ()) -> Callable[..., Tensor]:
        """Returns `kernel` with zeros after the checked tokens and rows. It gets the documents after its tensors."""
        on_gpu = self._setup.device.type == "cuda"
        length = self._job_length if on_gpu else self.length
        batch = self._job_batch if on_gpu else self._batch
        # The zeros are documents too, none of them longer than the job's.
        whole, rest = divmod(length - self.length, self._setup.seq_length)
        documents = self._documents([*self._lengths, rest, *[self._setup.seq_length] * whole])

        def padded(tensor: Tensor) -> Tensor:
            result = tensor.new_zeros(length, batch, *tensor.shape[2:])
            result[: self.length, : self._batch] = tensor
            return result

        def run(*tensors: Tensor) -> Tensor:
            arguments = [tensor if index in weights_at else padded(tensor) for index, tensor in enumerate(tensors)]
            return kernel(*arguments, documents)[: self.length, : self._batch]

        return run


def _as_gdn_sees_it(setup: KernelSetup) -> KernelSetup:
    """With flash-linear-attention, CP gives GDN a run of the tokens, and not a share of the heads."""
    if not setup.uses_flash_linear:
        return setup
    return replace(setup, seq_length=setup.seq_length // setup.cp, cp=1)


def _gdn_heads(setup: KernelSetup) -> GdnHeads:
    model = setup.model
    ranks = setup.tp * setup.cp
    key_heads = model.linear_num_key_heads // ranks
    value_heads = model.linear_num_value_heads // ranks
    return GdnHeads(key_heads, model.linear_key_head_dim, value_heads, model.linear_value_head_dim)


def _side_by_side(*outputs: Tensor) -> Tensor:
    """Joins a kernel's [seq, batch, ...] outputs, since a comparison takes one."""
    return torch.cat([output.flatten(2).float() for output in outputs], dim=-1)


def _gdn_implementation(setup: KernelSetup) -> str:
    return "flash-linear-attention's" if setup.uses_flash_linear else "our torch"


def _delta_rule(setup: KernelSetup) -> Comparison:
    setup = _as_gdn_sees_it(setup)
    made = _Inputs(setup)
    key_heads, key_dim, value_heads, value_dim = _gdn_heads(setup)
    # The first head forgets slowly, so that a state which is passed on wrongly shows.
    rates = torch.logspace(-2, 0, value_heads).to(setup.device)
    inputs = {
        "q": made.tokens(key_heads, key_dim),
        "k": made.tokens(key_heads, key_dim),
        "v": made.tokens(value_heads, value_dim),
        "the decay": -made.tokens(value_heads, dtype=torch.float32).sigmoid() * rates,
        "beta": made.tokens(value_heads).sigmoid(),
    }

    def flash(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Documents | None) -> Tensor:
        q, k = (F.normalize(x.float(), dim=-1).to(x.dtype) for x in (q, k))
        return flash_linear.delta_rule(RuleInputs(q, k, v, log_decay, beta), documents)

    kernel = flash if setup.uses_flash_linear else delta_rule.delta_rule
    plain = partial(reference.delta_rule, documents=made.documents)
    return Comparison(_gdn_implementation(setup), made.at_job_length(kernel), plain, inputs)


def _convolution(setup: KernelSetup) -> Comparison:
    if setup.uses_flash_linear:
        return _gdn_inputs(_as_gdn_sees_it(setup))
    made = _Inputs(setup)
    channels = sum(_gdn_heads(setup).sections[:3])
    inputs = {
        "the input": made.tokens(channels),
        "the weight": made.noise(channels, setup.model.linear_conv_kernel_dim),
    }
    plain = partial(reference.causal_conv, documents=made.documents)
    return Comparison("our torch", made.at_job_length(causal_conv.causal_conv, weights_at=(1,)), plain, inputs)


def _gdn_inputs(setup: KernelSetup) -> Comparison:
    """The convolution, in one kernel with the L2 norms and the gates."""
    made = _Inputs(setup)
    heads = _gdn_heads(setup)
    inputs = {
        "the input": made.tokens(sum(heads.sections)),
        "the weight": made.noise(sum(heads.sections[:3]), 1, setup.model.linear_conv_kernel_dim),
        "A_log": made.noise(heads.value_heads, dtype=torch.float32),
        "dt_bias": made.noise(heads.value_heads),
    }

    def run(function: Callable[..., tuple[RuleInputs, Tensor]], *arguments: Any) -> Tensor:
        *tensors, documents = arguments
        (q, k, v, log_decay, beta), gate = function(*tensors, heads, documents.positions if documents else None)
        size = heads.key_dim**0.5  # An error in q or k is to weigh as much as one in v.
        return _side_by_side(q * size, k * size, v, log_decay, beta, gate)

    def plain(*tensors: Tensor) -> Tensor:
        return run(reference.gdn_inputs, *tensors, made.documents)

    kernel = made.at_job_length(partial(run, fused.gdn_inputs), weights_at=(1, 2, 3))
    return Comparison("our fused", kernel, plain, inputs)


def _gated_norm(setup: KernelSetup) -> Comparison:
    made = _Inputs(replace(setup, seq_length=setup.seq_length // setup.cp))
    heads = setup.model.linear_num_value_heads // setup.tp
    size = setup.model.linear_value_head_dim
    eps = setup.model.rms_norm_eps
    inputs = {
        "the input": made.tokens(heads, size),
        "the weight": made.noise(size, dtype=torch.float32),
        "the gate": made.tokens(heads, size),
    }
    gated_norm = fused.gated_rms_norm if setup.uses_flash_linear else norm.rms_norm

    def kernel(x: Tensor, weight: Tensor, gate: Tensor, documents: Documents | None) -> Tensor:
        return gated_norm(x, weight, eps, gate)

    def plain(x: Tensor, weight: Tensor, gate: Tensor) -> Tensor:
        return reference.rms_norm(x, weight, eps, gate)

    implementation = "our fused" if setup.uses_flash_linear else "our torch"
    return Comparison(implementation, made.at_job_length(kernel, weights_at=(1,)), plain, inputs)


def _norm(setup: KernelSetup) -> Comparison:
    made = _Inputs(setup)
    size = setup.model.hidden_size
    inputs = {"the input": made.tokens(size), "the weight": made.noise(size, dtype=torch.float32)}
    rms_norm = flash_linear.rms_norm if setup.uses_flash_linear else norm.rms_norm

    def kernel(x: Tensor, weight: Tensor, documents: Documents | None) -> Tensor:
        return rms_norm(x, weight, setup.model.rms_norm_eps)

    plain = partial(reference.rms_norm, eps=setup.model.rms_norm_eps)
    return Comparison(_gdn_implementation(setup), made.at_job_length(kernel, weights_at=(1,)), plain, inputs)


def _norm_and_rope(setup: KernelSetup) -> Comparison:
    made = _Inputs(setup)
    model = setup.model
    kv_heads = max(1, model.num_key_value_heads // setup.tp)
    per_kv_head = model.num_attention_heads // setup.tp // kv_heads
    inputs = {
        "the input": made.tokens(kv_heads, 2 * per_kv_head + 2, model.head_dim),
        "the queries' weight": made.noise(model.head_dim),
        "the keys' weight": made.noise(model.head_dim),
    }
    # The last positions have the largest angles, whose sines are the hardest to get right.
    angles = rotary_angles(model, setup.seq_length - 1 - torch.arange(made.length, device=setup.device))
    amplitude = model.yarn.amplitude if model.yarn else 1.0

    def run(function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> Tensor:
        return _side_by_side(*function(*tensors, model.rms_norm_eps, angles, amplitude))

    kernel = partial(run, fused.attention_inputs)
    return Comparison("our fused", kernel, partial(run, reference.attention_inputs), inputs)


def _shared_gate(setup: KernelSetup) -> Comparison:
    made = _Inputs(setup)
    size = setup.model.hidden_size
    inputs = {
        "the expert's output": made.tokens(size),
        "the hidden states": made.tokens(size),
        "the weight": made.noise(1, size) * size**-0.5,
    }
    return Comparison("our fused", fused.shared_gate, reference.shared_gate, inputs)


def _attention_inputs(setup: KernelSetup, made: _Inputs) -> dict[str, Tensor]:
    ranks = setup.tp * setup.cp
    heads = setup.model.num_attention_heads // ranks
    kv_heads = max(1, setup.model.num_key_value_heads // ranks)
    return {
        "q": made.tokens(heads, setup.model.head_dim),
        "k": made.tokens(kv_heads, setup.model.head_dim),
        "v": made.tokens(kv_heads, setup.model.head_dim),
    }


def _attention(setup: KernelSetup) -> Comparison:
    made = _Inputs(setup)
    attend = transformer_engine.causal_attention if setup.uses_te_attention else attention.causal_attention

    def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return reference.draft_attention(query, [(key, value)], made.documents)

    implementation = "Transformer Engine's" if setup.uses_te_attention else "torch's"
    kernel = made.at_job_length(partial(attend, dropout=0.0))
    return Comparison(implementation, kernel, plain, _attention_inputs(setup, made))


def _draft_attention(setup: KernelSetup) -> Comparison:
    made = _Inputs(setup)
    inputs = _attention_inputs(setup, made)
    second_step = _attention_inputs(setup, made)
    inputs |= {"the second step's k": second_step["k"], "the second step's v": second_step["v"]}

    def on_two_steps(attend: Callable[..., Tensor], query: Tensor, *others: Tensor) -> Tensor:
        return attend(query, [others[:2], others[2:]], made.documents)

    kernel = partial(on_two_steps, draft_attention)
    return Comparison("our torch", kernel, partial(on_two_steps, reference.draft_attention), inputs)


def _grouped_gemm(setup: KernelSetup, rows: int, columns: int, uses_te: bool) -> Comparison:
    made = _Inputs(setup)
    counts = _TOKENS_OF_EXPERTS
    inputs = {"the input": made.noise(sum(counts), columns), "the weights": made.noise(len(counts), rows, columns)}
    grouped_linear = transformer_engine.grouped_linear if uses_te else experts.grouped_linear
    return Comparison(
        "Transformer Engine's" if uses_te else "torch's",
        lambda x, weights: grouped_linear(x, counts, weights),
        lambda x, weights: reference.grouped_linear(x, counts, weights),
        inputs,
    )


def _experts(setup: KernelSetup) -> Comparison:
    assert setup.model.experts
    width = setup.model.experts.moe_intermediate_size // setup.expert_tp
    return _grouped_gemm(setup, 2 * width, setup.model.hidden_size, setup.uses_te_experts)


def _expert_adapters(setup: KernelSetup) -> Comparison:
    """LoRA's GEMMs are torch's on either backend, and as narrow as that kernel can take."""
    return _grouped_gemm(setup, 8, setup.model.hidden_size, uses_te=False)


def _loss(setup: KernelSetup, kind: str) -> Comparison:
    made = _Inputs(setup)
    tokens = _DRAFT_STEPS * max(1, made.length // _DRAFT_STEPS)
    vocabulary = setup.model.padded_vocab_size(setup.tp) // setup.tp
    # With signs alone, bf16 holds each logit exactly. Rounding would flip the signs in total variation's gradient.
    inputs = {
        "the hidden states": made.noise(tokens, _LOSS_HIDDEN_SIZE).sign(),
        "the weight": made.noise(vocabulary, _LOSS_HIDDEN_SIZE).sign() * _LOSS_HIDDEN_SIZE**-0.5,
    }
    scales = made.noise(tokens, dtype=torch.float32).sigmoid()
    teacher = made.noise(tokens, _LOSS_HIDDEN_SIZE).sign()
    labels = torch.linspace(0, vocabulary - 1, tokens).long().to(setup.device)
    present = torch.ones(tokens // _DRAFT_STEPS, _DRAFT_STEPS, dtype=torch.bool, device=setup.device)

    def kernel(hidden: Tensor, weight: Tensor) -> Tensor:
        if kind == "tv":
            return cross_entropy.linear_total_variation(hidden, weight, teacher, scales, present)[0]
        return cross_entropy.linear_cross_entropy(hidden, weight, teacher if kind == "kl" else labels, scales)[0]

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        if kind == "tv":
            return reference.linear_total_variation(hidden, weight, teacher.float(), scales, present)[0]
        if kind == "kl":
            return reference.linear_kl(hidden, weight, teacher.float(), scales)[0]
        return reference.linear_cross_entropy(hidden, weight, labels, scales)[0]

    return Comparison("our fused", kernel, plain, inputs)


def _log_probs(setup: KernelSetup) -> Comparison:
    made = _Inputs(setup)
    vocabulary = setup.model.padded_vocab_size(setup.tp) // setup.tp
    inputs = {
        "the hidden states": made.noise(made.length, _LOSS_HIDDEN_SIZE).sign(),
        "the weight": made.noise(vocabulary, _LOSS_HIDDEN_SIZE).sign() * _LOSS_HIDDEN_SIZE**-0.5,
    }
    labels = torch.linspace(0, vocabulary - 1, made.length).long().to(setup.device)
    temperatures = 0.5 + made.noise(made.length, dtype=torch.float32).sigmoid()

    def kernel(hidden: Tensor, weight: Tensor) -> Tensor:
        return log_probs_and_entropy(hidden, weight, labels, temperatures)

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        return reference.log_probs_and_entropy(hidden, weight, labels, temperatures)

    return Comparison("our fused", kernel, plain, inputs)


GDN_KERNELS = ("delta rule", "convolution", "gated norm")
# These run only where flash-linear-attention does. Elsewhere their work is done by Megatron's own modules.
FUSED_ONLY_KERNELS = ("RoPE", "shared expert's gate")
LOSS_KERNELS = {"cross_entropy": "cross-entropy loss", "kl": "KL loss", "tv": "total variation loss"}
KERNELS: dict[str, Callable[[KernelSetup], Comparison]] = {
    "delta rule": _delta_rule,
    "attention": _attention,
    "grouped GEMM": _experts,
    "convolution": _convolution,
    "gated norm": _gated_norm,
    "RoPE": _norm_and_rope,
    "shared expert's gate": _shared_gate,
    "RMS norm": _norm,
    **{name: partial(_loss, kind=kind) for kind, name in LOSS_KERNELS.items()},
    "draft attention": _draft_attention,
    "grouped GEMM of LoRA": _expert_adapters,
    "log-probabilities": _log_probs,
}
