"""A mixin for any mcore-bridge bridge: each weight is loaded into, and saved from, the stage that owns it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from mcore_bridge.bridge import GPTBridge
from mcore_bridge.utils import is_master
from tqdm import tqdm  # type: ignore[import-untyped]

from mcore_qwen35.integrations.mcore_bridge.behaviour import loading_every_weight
from mcore_qwen35.integrations.mcore_bridge.placement import local_stage, split_placement
from mcore_qwen35.integrations.mcore_bridge.releases import deferred_tensors
from mcore_qwen35.layout import Placement, StagePlan
from mcore_qwen35.layout.placement import EMBEDDING

Tensors = dict[str, Any]

# Every rank joins the broadcast of each saved tensor. A rank that doesn't own the tensor passes this model.
_EMPTY_MODEL = SimpleNamespace(language_model=SimpleNamespace())


class OwnershipBridge(GPTBridge):
    """Converts the embedding, the layers, the final norm, the MTP head and the output projection, each on its stage."""

    def _convert(
        self, mg_models: Sequence[Any], hf_state_dict: Tensors, hf_prefix: str, to_mcore: bool, tqdm_desc: str = ""
    ) -> Iterator[Any]:
        """Loading is given one chunk at a time, and saving all of a rank's chunks at once."""
        placement = split_placement(self.config)
        if placement is None:
            yield from super()._convert(mg_models, hf_state_dict, hf_prefix, to_mcore, tqdm_desc)
            return
        if to_mcore:
            source = self._convert_hf_state_dict(self._remove_prefix(hf_state_dict, hf_prefix), True)
            (model,) = mg_models
            language_model = model.language_model if self.is_multimodal else model
            with contextlib.nullcontext() if self._peft_format else loading_every_weight(language_model):
                for _ in self._convert_parts(placement, mg_models, source, True, tqdm_desc):
                    pass
            return
        for saved in self._convert_parts(placement, mg_models, {}, False, tqdm_desc):
            yield from deferred_tensors(self, hf_prefix)
            yield from self._add_prefix(self._convert_hf_state_dict(saved, False), hf_prefix).items()

    def _convert_parts(
        self, placement: Placement, models: Sequence[Any], source: Tensors, loading: bool, title: str
    ) -> Iterator[Tensors]:
        """Loads or saves one part of the model at a time. In saving, it yields each part's tensors."""
        chunks = {local_stage(placement, model.vp_stage): model for model in models}

        def owners(owns: Callable[[StagePlan], bool], otherwise: Any = _EMPTY_MODEL) -> list[Any]:
            """Returns this rank's chunks that own a part. In saving, a rank with none takes part with `otherwise`."""
            held = [model for stage, model in chunks.items() if owns(stage)]
            return held if held or loading else [otherwise]

        def language_model(model: Any) -> Any:
            return model.language_model if self.is_multimodal else model

        for model in owners(lambda stage: stage.embeds_input):
            yield self._convert_pre_process(model, source, "", loading)

        layers: dict[int, Any] = {}
        for stage, model in chunks.items():
            layers.update(zip(stage.layers, language_model(model).decoder.layers, strict=True))
        indices = layers if loading else range(self.config.num_layers)
        is_quiet = self._disable_tqdm or not is_master()
        for index in tqdm(indices, desc=title, dynamic_ncols=True, disable=is_quiet):
            yield self._set_layer_state(layers.get(index), source, f"{self.hf_layers_prefix}.", index, loading)

        for model in owners(lambda stage: stage.has_final_norm):
            norm = source if loading else {}
            super()._set_final_layernorm(language_model(model), norm, loading)
            yield norm

        # Some families save the output projection again under the head's name, so the loss stage must pass its own.
        for model in owners(lambda stage: stage.has_mtp, otherwise=models[-1]):
            if loading and not model.pre_process:
                self._set_state_dict(language_model(model), EMBEDDING, source, self.hf_embed_key, loading)
            num_heads = 1 if self.config.mtp_use_repeated_layer else self.config.mtp_num_layers
            for index in range(num_heads):
                yield self._convert_mtp_layer(language_model(model), source, f"{self.hf_mtp_prefix}.", index, loading)

        for model in owners(lambda stage: stage.has_loss):
            yield self._convert_post_process(model, source, "", loading)

    def _set_final_layernorm(self, lm_model: Any, hf_state_dict: Tensors, to_mcore: bool) -> None:
        """`_convert_post_process` calls this on the loss stage, which in a split layout never has the norm."""
        if split_placement(self.config) is None:
            super()._set_final_layernorm(lm_model, hf_state_dict, to_mcore)
