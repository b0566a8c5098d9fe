"""The loader. It describes the whole model with no knowledge of the layout; a stage is a slice of that."""

from dataclasses import dataclass
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.multi_token_prediction import (
    MultiTokenPredictionBlockSubmodules,
    get_mtp_layer_spec_for_backend,
)
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from mcore_qwen35.compat.packages import Backend
from mcore_qwen35.compat.versions import dense_mlp_spec, moe_spec, norm_before_moe
from mcore_qwen35.layout import StagePlan
from mcore_qwen35.model.architecture.language_model import Architecture, LayerType
from mcore_qwen35.model.attention import GatedAttention
from mcore_qwen35.model.backends import spec_provider
from mcore_qwen35.model.gdn import GatedDeltaNet, GatedDeltaNetSubmodules
from mcore_qwen35.model.shared_expert import SharedExpert


@dataclass(frozen=True)
class ModelSpec:
    """The spec of every decoder layer and of the MTP head's layer. `provider` is the backend's spec provider."""

    layers: tuple[ModuleSpec, ...]
    mtp_layer: ModuleSpec
    provider: Any

    def decoder_block(self, stage: StagePlan) -> TransformerBlockSubmodules:
        """Returns the stage's slice of the layers, which may be empty."""
        norm = self.provider.layer_norm(rms_norm=True) if stage.has_final_norm else None
        return TransformerBlockSubmodules([self.layers[index] for index in stage.layers], layer_norm=norm)

    def mtp_block(self, stage: StagePlan) -> MultiTokenPredictionBlockSubmodules | None:
        """Returns the MTP head's spec. Megatron's own would copy the stage's last layer, which may be GDN or absent."""
        if not stage.has_mtp:
            return None
        return MultiTokenPredictionBlockSubmodules([get_mtp_layer_spec_for_backend(self.mtp_layer, self.provider)])


def describe_model(model: Architecture, backend: Backend) -> ModelSpec:
    """Returns the specs of the whole model, made of the backend's modules."""
    provider = spec_provider(backend)
    return ModelSpec(
        layers=tuple(_layer(kind, model, provider) for kind in model.layer_types),
        # Every Qwen release ends on an attention layer, and its head is one more. The head's checkpoint format has no
        # GDN layer, so a model that ends on one gets this spec too.
        mtp_layer=_layer("full_attention", model, provider),
        provider=provider,
    )


def _layer(kind: LayerType, model: Architecture, provider: Any) -> ModuleSpec:
    """The token mixer's first projection holds the input norm, and a dense MLP's holds the norm before it."""
    first = provider.column_parallel_linear() if model.experts else provider.column_parallel_layer_norm_linear()
    # The backend's activation is only offered here. Megatron takes it if `use_te_activation_func` is set.
    mlp = MLPSubmodules(
        linear_fc1=first, linear_fc2=provider.row_parallel_linear(), activation_func=provider.activation_func()
    )
    return ModuleSpec(
        TransformerLayer,
        submodules=TransformerLayerSubmodules(
            self_attention=_attention(model, provider) if kind == "full_attention" else _gated_delta_net(provider),
            self_attn_bda=get_bias_dropout_add,
            pre_mlp_layernorm=norm_before_moe(provider) if model.experts else IdentityOp,
            mlp=moe_spec(provider, SharedExpert, mlp) if model.experts else dense_mlp_spec(mlp),
            mlp_bda=get_bias_dropout_add,
        ),
    )


def _attention(model: Architecture, provider: Any) -> ModuleSpec:
    norm = provider.layer_norm(rms_norm=True, for_qk=True)
    submodules = SelfAttentionSubmodules(
        linear_qkv=provider.column_parallel_layer_norm_linear(),
        core_attention=provider.core_attention(),
        linear_proj=provider.row_parallel_linear(),
        q_layernorm=norm,
        k_layernorm=norm,
    )
    params = {"attn_mask_type": AttnMaskType.causal, "rotary_amplitude": model.yarn.amplitude if model.yarn else 1.0}
    return ModuleSpec(GatedAttention, params=params, submodules=submodules)


def _gated_delta_net(provider: Any) -> ModuleSpec:
    submodules = GatedDeltaNetSubmodules(provider.column_parallel_layer_norm_linear(), provider.row_parallel_linear())
    return ModuleSpec(GatedDeltaNet, submodules=submodules)
