"""The files that `generate` and `eval` write. Rows may have taken days to sample, so none is ever replaced."""

import glob
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mcore_qwen35.console import note
from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.config.data_section import DataSection
from mcore_qwen35.trainer.decoding.prompts import Prompts
from mcore_qwen35.trainer.runtime.privacy import keep_as_private_as_each
from mcore_qwen35.weights.files import lock, private_partial, sole_writer, write_whole

GENERATIONS = "generations.jsonl"
EVAL_GENERATIONS = "eval-generations.jsonl"  # `eval`'s rows, if `generate` has written GENERATIONS
ACCEPTANCE = "acceptance.json"
EVALUATION = "eval.json"
EARLIER = "earlier-results"
_RECORD = ".generations.json"  # which command wrote GENERATIONS, and with what settings
_FIELDS = {"index", "repeat", "finish_reason", "num_drafts", "accepted_per_position", "output_ids", "input_ids"}
_ADVICE = "Set another generate.output_dir, or move that file away."

Row = dict[str, Any]  # one line of GENERATIONS


@dataclass(frozen=True)
class RowsFile:
    path: Path
    finished: frozenset[int] = field(default_factory=frozenset)  # the prompts that an earlier launch answered

    def append(self, row: Row) -> None:
        """Each copy of the model appends its own rows."""
        with self.path.open("a", encoding="utf-8") as file:
            lock(file, wait=True)
            file.write(json.dumps(row) + "\n")
            file.flush()

    def sort(self) -> list[Row]:
        """Puts the rows in order, once all have been appended, and returns them."""
        rows = sorted(_read_rows(self.path), key=lambda row: (row["repeat"], row["index"]))
        with private_partial(self.path) as partial:
            partial.touch(self.path.stat().st_mode)
            with partial.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        return rows


def claimed(folder: Path, prompts: Prompts, data: DataSection, scored: bool) -> AbstractContextManager[None]:
    """Locks the folder for results, and refuses to write them over a file that the config reads.

    The lock is not training's, so decoding can run beside a live run.
    """
    inputs = {path.resolve(): "generate.prompts" for location in prompts.locations for path in location.files}
    # `generate` may write and finish the file that `data:` names. `eval`'s rows never become training data.
    if scored or _written_by(folder) == "eval":
        for key, sources in (("data.train", data.train), ("data.valid", data.valid)):
            for source in sources or ():
                names = [source.path, *glob.glob(source.path, recursive=True)]  # noqa: PTH207
                inputs |= {Path(name).resolve(): key for name in names}
    for path in (_rows_path(folder, scored), folder / ACCEPTANCE, folder / EVALUATION):
        if path.resolve() in inputs:
            key = inputs[path.resolve()]
            raise UserError(f"The results would replace {path}, which is {key}. Set another generate.output_dir.")
    return sole_writer(folder / ".decoding.lock", "generate.output_dir")


def open_rows(folder: Path, prompts: Prompts, settings: dict[str, Any], scored: bool) -> RowsFile:
    """Begins the file of rows, or finds how far `generate` got. Only the holder of the folder's lock calls it.

    Args:
        folder: Where the results go.
        prompts: The prompts.
        settings: All else that decides the rows, as plain values by name.
        scored: Whether the command is `eval`.
    """
    path = _rows_path(folder, scored)
    if not scored and _written_by(folder) == "generate":
        _require_same_settings(folder, settings)
        return RowsFile(path, _finished_prompts(path, prompts))
    _set_aside(folder, [path.name, EVALUATION, ACCEPTANCE])
    if path.name == GENERATIONS:
        record = {"command": "eval" if scored else "generate", "settings": settings}
        write_whole(folder / _RECORD, json.dumps(record))
    path.touch()
    keep_as_private_as_each(path, [location.files for location in prompts.locations])
    return RowsFile(path)


def _record(folder: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads((folder / _RECORD).read_bytes())
    except (OSError, ValueError):
        return {}
    return record


def _written_by(folder: Path) -> str | None:
    """Returns the command that wrote GENERATIONS, or None if that is empty. With no record, it assumes `generate`."""
    path = folder / GENERATIONS
    if not path.exists() or path.stat().st_size == 0:
        return None
    command: str = _record(folder).get("command", "generate")
    return command


def _rows_path(folder: Path, scored: bool) -> Path:
    return folder / (EVAL_GENERATIONS if scored and _written_by(folder) == "generate" else GENERATIONS)


def _set_aside(folder: Path, names: list[str]) -> None:
    """Moves these files, unless they are absent or empty, to a new numbered folder under EARLIER."""
    found = [folder / name for name in names if (folder / name).exists() and (folder / name).stat().st_size]
    if not found:
        return
    places = (folder / EARLIER / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir(parents=True)
    for path in found:
        path.rename(place / path.name)
    note(f"The earlier {', '.join(path.name for path in found)} are now in {place}")


def _require_same_settings(folder: Path, settings: dict[str, Any]) -> None:
    path = folder / GENERATIONS
    earlier = _record(folder).get("settings")
    if earlier is None:
        raise UserError(f"{path} exists, and nothing says how its rows were sampled. {_ADVICE}")
    now = json.loads(json.dumps(settings))  # as they would be read back: tuples become lists
    if earlier["weights"] != now["weights"]:
        raise UserError(
            f"{path} holds the rows of other weights, which were in {earlier['model']}. "
            f"To finish it, name those in generate.model. Otherwise: {_ADVICE}"
        )
    for name, value in now.items():
        if name != "model" and earlier.get(name) != value:
            raise UserError(f"{path} was sampled with {name} {earlier.get(name)}, which is now {value}. {_ADVICE}")


def _finished_prompts(path: Path, prompts: Prompts) -> frozenset[int]:
    finished = set()
    for row in _read_rows(path):
        index = row["index"]
        is_ours = 0 <= index < len(prompts.rows) and _answers(row, prompts)
        if not is_ours or index in finished:
            raise UserError(f"{path} holds rows for other prompts than generate.prompts gives, from {index}. {_ADVICE}")
        finished.add(index)
    return frozenset(finished)


def _answers(row: Row, prompts: Prompts) -> bool:
    prompt = prompts.rows[row["index"]]
    images = [image.file.as_written() for image in prompt.images]
    return row["input_ids"] == prompt.ids.tolist() + row["output_ids"] and row.get("images", []) == images


def _read_rows(path: Path) -> Iterator[Row]:
    """A last line that a kill cut short is removed from the file."""
    with path.open("r+b") as file:
        for number, line in enumerate(file, start=1):
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            is_row = isinstance(row, dict) and row.keys() >= _FIELDS and isinstance(row["index"], int)
            if not line.endswith(b"\n"):
                end = file.seek(0, os.SEEK_END)
                if row is None:
                    file.truncate(end - len(line))
                    return
                file.write(b"\n")
            if is_row:
                yield row
            elif line.strip():
                raise UserError(f"{path}, line {number}, is no row of ours. Delete the line, and it is decoded again.")
