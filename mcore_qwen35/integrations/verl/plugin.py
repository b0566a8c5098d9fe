"""What verl loads as it is imported: the configs that `model_engine=mcore_qwen35` and `engine=mcore_qwen35` select.

Each is verl's own for Megatron, with our class for the engine's settings. Importing that class registers the engine. So
a process that doesn't use it imports neither Megatron nor the rest of this package.
"""

from typing import Any

from hydra.core.config_store import ConfigStore

from mcore_qwen35.integrations.verl import STRATEGY

_LAYOUT = "pipeline_model_parallel_layout"
_OF_THE_ACTOR = "actor_rollout_ref.actor.megatron"


def _engine(**changes: Any) -> dict[str, Any]:
    return {
        "_target_": "mcore_qwen35.integrations.verl.settings.EngineSettings",
        _LAYOUT: None,
        "mtp_trains_policy": False,
        "override_transformer_config": {"attention_backend": "auto"},
        **changes,
    }


def _register_configs() -> None:
    store = ConfigStore.instance()
    # The SFT trainer's.
    store.store(STRATEGY, {"defaults": ["megatron", "_self_"], **_engine()}, group="engine")
    # The PPO trainer's. It finds each role's config by the engine's name.
    store.store(STRATEGY, {"model_engine": "megatron"}, group="model_engine", package="_global_")
    like_the_actor = {name: f"${{{_OF_THE_ACTOR}.{name}}}" for name in (_LAYOUT, "dtype")}
    engines = {
        "actor": _engine(),
        # Its `override_transformer_config` is the actor's already.
        "ref": {"_target_": _engine()["_target_"], **like_the_actor},
        "critic": _engine(),
    }
    for role, engine in engines.items():
        config = {"defaults": [f"megatron_{role}", "_self_"], "megatron": engine}
        store.store(f"{STRATEGY}_{role}", config, group=role)


_register_configs()
