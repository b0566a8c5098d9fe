"""Which YAML file a default `output.dir` belongs to. Two files with the same name would otherwise share one folder."""

import hashlib
import json
from pathlib import Path

from mcore_qwen35.errors import UserError
from mcore_qwen35.weights.files import write_whole
from mcore_qwen35.weights.sources.checkpoints import checkpoint_folders

_OWNER = ".config-file.json"


def _describe(config_file: Path) -> dict[str, str]:
    """A pipe has been read already, and can't be read again."""
    content = config_file.read_bytes() if config_file.is_file() else b""
    return {"path": str(config_file.resolve()), "sha256": hashlib.sha256(content).hexdigest()}


def record_owner(output_dir: Path, config_file: Path) -> None:
    """Notes in `output_dir` which YAML file's run it holds."""
    write_whole(output_dir / _OWNER, json.dumps(_describe(config_file)))


def require_own_folder(output_dir: Path, config_file: Path) -> None:
    """Refuses a folder that holds another YAML file's checkpoints. The file may be edited or moved, but not both."""
    try:
        owner = json.loads((output_dir / _OWNER).read_bytes())
    except (OSError, ValueError):
        return
    own = _describe(config_file)
    if checkpoint_folders(output_dir) and owner["path"] != own["path"] and owner["sha256"] != own["sha256"]:
        raise UserError(
            f"{config_file} has no output.dir, and the default, {output_dir}, holds the run of {owner['path']}. "
            f"Set output.dir to another folder, or to {output_dir} if that is the run that you mean."
        )
