"""What may change when a run resumes. Every key is either fixed here, or free and reported."""

from typing import Any

from mcore_qwen35.architecture.language_model import Architecture, read_architecture
from mcore_qwen35.config.data_section import ORDER_KEYS
from mcore_qwen35.config.run import Run
from mcore_qwen35.config.schema import run_config_type
from mcore_qwen35.drafters.registry import STANDALONE
from mcore_qwen35.errors import UserError
from mcore_qwen35.sources.checkpoints import Checkpoint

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
START_KEYS = ("model.init", "model.init_mtp", "model.load_optimizer", "train.seed")


def changed_keys(run: Run, checkpoint: Checkpoint) -> dict[str, tuple[Any, Any]]:
    """A key that is newer than the checkpoint counts as having had its default."""
    defaults = run_config_type().model_validate({"model": {"path": ""}}).model_dump(mode="json")
    defaults["optimizer"]["optimizer"] = "adam"
    then, now = (
        {
            f"{section}.{key}": value
            for config in (defaults, given)
            for section, keys in config.items()
            for key, value in keys.items()
        }
        for given in (checkpoint.manifest.config, run.resolved())
    )
    return {key: (then.get(key), now.get(key)) for key in now | then if then.get(key) != now.get(key)}


def refusal(checkpoint: Checkpoint, problem: str) -> UserError:
    return UserError(
        f"Can't resume {checkpoint.folder}: {problem}. Undo that, or use another output.dir. "
        "There, model.path may name any checkpoint to go on from."
    )


def check_resume(run: Run, checkpoint: Checkpoint, data_digest: str | None) -> list[str]:
    """Returns a line for each key that has changed and may."""
    manifest = checkpoint.manifest
    saved = read_architecture(checkpoint.model_config(), str(checkpoint.folder))
    if saved.yarn != run.architecture.yarn:
        was, now = (model.yarn or "off" for model in (saved, run.architecture))
        raise refusal(checkpoint, f"YaRN (model.rope_scaling, or the model's config) was {was} and is now {now}")
    for field in Architecture.model_fields:
        if (was := getattr(saved, field)) != (now := getattr(run.architecture, field)):
            raise refusal(checkpoint, f"model.path is another model, whose {field} is {now} and not {was}")
    changes = changed_keys(run, checkpoint)
    start_keys = (*START_KEYS, *(f"{name}.path" for name in STANDALONE))
    for key in OPTIMIZER_STATE_KEYS + start_keys + (ORDER_KEYS if manifest.consumed_samples else ()):
        if key in changes:
            raise refusal(checkpoint, f"{key} was {changes[key][0]} and is now {changes[key][1]}")
    if manifest.has_vision and not run.vision:
        raise refusal(checkpoint, "it holds the vision tower, and data.images is now false")
    if (drafter := run.standalone) and drafter.config != checkpoint.drafter_config(drafter.name):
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
    return [f"Changed at resume: {key} from {was} to {now}" for key, (was, now) in changes.items()]
