"""What may change when a run resumes.

Some keys are fixed. Those that affect learning may change if `train.change_at_resume` lists them. Any other change is
allowed, and reported.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.language_model import Architecture, read_architecture
from mcore_qwen35.model.architecture.values import as_number
from mcore_qwen35.trainer.config.data_section import ORDER_KEYS
from mcore_qwen35.trainer.config.defaults import EARLIER_DEFAULTS
from mcore_qwen35.trainer.config.run import Run
from mcore_qwen35.trainer.config.schema import RunConfig
from mcore_qwen35.weights.sources.checkpoints import Checkpoint, find_checkpoint

# They decide which tensors the optimizer holds, and in what form.
OPTIMIZER_STATE_KEYS = (
    "model.dtype",
    "optimizer.optimizer",
    "train.trainable",
    "mtp.num_steps",
    "lora.rank",
    "lora.alpha",
    "lora.targets",
)
# They would be ignored, since the weights come from the checkpoint.
START_KEYS = ("model.init", "model.init_mtp", "model.load_optimizer", "train.seed", "dflash.path")
# They change the objective or the optimizer's steps, so a config that differs in one is usually another run's.
LEARNING_KEYS = (
    "mtp.loss",
    "mtp.loss_scaling_factor",
    "mtp.step_weights",
    "mtp.detach",
    "lora.dropout",
    "dflash.loss",
    "dflash.loss_decay_gamma",
    "dflash.num_anchors",
    "dflash.selector_loss_alpha",
    "optimizer.lr",
    "optimizer.min_lr",
    "optimizer.lr_decay_style",
    "optimizer.lr_warmup_*",
    "optimizer.lr_wsd_*",
    "optimizer.*weight_decay*",
    "optimizer.apply_wd_*",
    "optimizer.decoupled_*",
    "optimizer.adam_*",
    "optimizer.clip_grad",
    "optimizer.muon_momentum",
    "optimizer.muon_nesterov",
    "optimizer.muon_split_*",
    "optimizer.muon_*scale_*",
    "optimizer.muon_coefficient_type",
    "optimizer.muon_num_ns_steps",
    "megatron.moe_router_skip_muon",
    "megatron.*_loss_coeff",
    "megatron.*_loss_weight",
    "megatron.moe_router_*load_balancing*",
    "megatron.*_dropout",
    "megatron.moe_input_jitter_eps",
    "megatron.moe_expert_capacity_factor",
    "megatron.moe_token_drop_policy",
)
# They may change while iterations are left, as when a job gets more GPUs.
BATCH_KEYS = ("train.global_batch_size", "train.rampup_batch_size")

Changes = dict[str, tuple[Any, Any]]  # by `section.key`: its value in the checkpoint, and its value now


def _by_key(config: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {f"{section}.{key}": value for section, keys in config.items() for key, value in keys.items()}


def _plain(value: Any) -> Any:
    """Megatron's keys are stored as they were typed, so 1e-3 may be text."""
    return as_number(value) if isinstance(value, str) else value


def changed_keys(run: Run, checkpoint: Checkpoint) -> Changes:
    """Compares the run's config with the checkpoint's. A key that is newer than the checkpoint had its default."""
    default_config = RunConfig.model_validate({"model": {"path": ""}})
    defaults = _by_key(default_config.model_dump(mode="json"))
    defaults["optimizer.optimizer"] = "adam"
    then = defaults | EARLIER_DEFAULTS.get(checkpoint.manifest.defaults, {}) | _by_key(checkpoint.manifest.config)
    now = defaults | _by_key(run.resolved())
    changes = {}
    for key in now | then:
        if _plain(then.get(key)) != _plain(now.get(key)):
            changes[key] = (then.get(key), now.get(key))
    return changes


def unmeant_change(checkpoint: Checkpoint, problem: str, keys: Sequence[str]) -> UserError:
    """Returns the error for a change that would be allowed if `train.change_at_resume` listed `keys`."""
    return UserError(
        f"Can't resume {checkpoint.folder}: {problem}. For a new run, use another output.dir. "
        f"To go on with this one all the same, set train.change_at_resume={','.join(keys)}."
    )


def refusal(checkpoint: Checkpoint, problem: str) -> UserError:
    return UserError(
        f"Can't resume {checkpoint.folder}: {problem}. Undo that, or use another output.dir. "
        "There, model.path may name any checkpoint to go on from."
    )


def check_resume(run: Run, checkpoint: Checkpoint, data_digest: str | None) -> list[str]:
    """Refuses to resume after a change that isn't allowed. Returns a line for each change that is.

    Args:
        run: The run as it is configured now.
        checkpoint: Its newest checkpoint.
        data_digest: The digest of its training data as that is now.
    """
    manifest = checkpoint.manifest
    _require_same_architecture(run.architecture, checkpoint)
    changes = changed_keys(run, checkpoint)
    fixed_keys = [*OPTIMIZER_STATE_KEYS, *START_KEYS]
    if manifest.consumed_samples:
        fixed_keys += ORDER_KEYS
    for key in fixed_keys:
        if key in changes:
            raise refusal(checkpoint, _in_words([key], changes))
    if bool(manifest.trunk) != bool(run.config.data.hidden_states):
        raise refusal(checkpoint, _in_words(["data.hidden_states"], changes))
    if manifest.has_vision and not run.vision:
        raise refusal(checkpoint, "it holds the vision tower, and data.images is now false")
    drafter = run.standalone
    if drafter and drafter.config != checkpoint.drafter_config(drafter.name):
        keys = [key for key in changes if key.startswith(f"{drafter.name}.")] or ["its config"]
        raise refusal(checkpoint, f"the {drafter.title} drafter is another, as {' and '.join(keys)} changed")
    if manifest.consumed_samples and data_digest != manifest.data_digest:
        raise refusal(
            checkpoint,
            "the training data, or how it is tokenised or blended, has changed, so the run's place in the data is lost",
        )
    source = run.source.checkpoint
    if source and "model.path" in changes and source.manifest.id not in (manifest.id, manifest.parent_id):
        raise refusal(checkpoint, f"model.path now names {source.folder}, which the run did not begin from")
    if run.train_iters < manifest.iteration:
        raise refusal(checkpoint, f"the run's length ({run.train_iters} iterations) is below its iteration")
    has_trained = manifest.iteration > 0
    if has_trained and manifest.iteration == run.train_iters:
        _require_same_finished_run(run, checkpoint, changes)
    elif has_trained:
        unmeant = [key for key in _learning_keys(run, changes) if key not in run.config.train.change_at_resume]
        if unmeant:
            raise unmeant_change(checkpoint, _in_words(unmeant, changes), unmeant)
    return [f"Changed at resume: {key} from {was} to {now}" for key, (was, now) in changes.items()]


def _require_same_architecture(model: Architecture, checkpoint: Checkpoint) -> None:
    saved = read_architecture(checkpoint.model_config(), str(checkpoint.folder))
    if saved.yarn != model.yarn:
        change = f"was {saved.yarn or 'off'} and is now {model.yarn or 'off'}"
        raise refusal(checkpoint, f"YaRN (model.rope_scaling, or the model's config) {change}")
    for field in Architecture.model_fields:
        was = getattr(saved, field)
        now = getattr(model, field)
        if was != now:
            raise refusal(checkpoint, f"model.path is another model, whose {field} is {now} and not {was}")


def _learning_keys(run: Run, changes: Changes) -> list[str]:
    """Returns the changed keys among `LEARNING_KEYS`, less those of a drafter that the run doesn't have."""
    unused = [name for name in ("mtp", "dflash") if not run.drafter or name != run.drafter.name]
    return [
        key
        for key in changes
        if any(fnmatchcase(key, pattern) for pattern in LEARNING_KEYS) and key.partition(".")[0] not in unused
    ]


def _in_words(keys: Sequence[str], changes: Changes) -> str:
    return "; ".join(f"{key} was {changes[key][0]} and is now {changes[key][1]}" for key in keys)


def _require_same_finished_run(run: Run, checkpoint: Checkpoint, changes: Changes) -> None:
    """With nothing left to train, a change would have no effect, and the result would pass for the new settings'."""
    keys = _learning_keys(run, changes) + [key for key in BATCH_KEYS if key in changes]
    if keys:
        raise refusal(checkpoint, f"it has no iteration left, and {_in_words(keys, changes)}")
    parent_id = checkpoint.manifest.parent_id
    named = Path(run.config.model.path).expanduser()
    parent = find_checkpoint(named, "model.path") if parent_id and named.is_dir() else None
    if parent and parent.manifest.id not in (parent_id, checkpoint.manifest.id):
        raise refusal(checkpoint, f"it has no iteration left, and model.path now names another model, {parent.folder}")
