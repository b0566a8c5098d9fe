"""The rows of Parquet files and Hugging Face datasets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.data.dialects import SPELLINGS, meaning_of
from mcore_qwen35.trainer.data.readers.locations import HUB, Location
from mcore_qwen35.trainer.data.readers.streams import Record
from mcore_qwen35.trainer.data.values import without_nulls
from mcore_qwen35.weights.sources.hub import download_once

_BATCH_ROWS = 256
_ARGUMENTS = set(SPELLINGS["call"]["arguments"]) - set(SPELLINGS["tool"]["parameters"])


def parquet_records(path: Path, key: str, keeps_null_arguments: bool) -> Iterator[Record]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            yield from _numbered(str(path), rows, keeps_null_arguments)
    except (OSError, KeyError, UnicodeError, pyarrow.ArrowException) as error:
        raise UserError(f"{key}: can't read {path} as Parquet: {_first_line(error)}") from None


def dataset_records(location: Location, keeps_null_arguments: bool) -> Iterator[Record]:
    try:
        import datasets
    except ImportError:
        raise UserError(f"{location} is a Hugging Face dataset, which needs this project's `datasets` extra.") from None

    is_remote = location.source.path.startswith(HUB)
    loaded = _split_from_hub(location) if is_remote else _load_split(location)
    _leave_undecoded(loaded.info.features, (datasets.Image, datasets.Audio, datasets.Video))
    yield from _numbered(location.source.path, iter(loaded.with_format(None)), keeps_null_arguments)


def _split_from_hub(location: Location) -> Any:
    """One process loads the split, and the others map the Arrow files that this leaves in the library's cache."""
    import datasets

    def download(commit: str | None) -> tuple[Path, list[Path]]:
        files = [Path(entry["filename"]) for entry in _load_split(location, commit).cache_files]
        folder = files[0].parent if files else Path()
        return folder, files

    _, files = download_once(location.source.path, f"{location.source.subset}/{location.split}", download)
    if not files:  # HF_DATASETS_IN_MEMORY_MAX_SIZE makes the library name none
        return _load_split(location)
    return datasets.concatenate_datasets([datasets.Dataset.from_file(str(file)) for file in files])


def _load_split(location: Location, commit: str | None = None) -> Any:
    import datasets

    source = location.source
    folder = Path(source.path)
    name, _, revision = source.path.removeprefix(HUB).removeprefix("datasets/").partition("@")
    is_saved = (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()
    if is_saved and source.subset:
        raise UserError(f"{location} was written by save_to_disk, so it has no `subset`.")
    try:
        if is_saved:
            loaded = datasets.load_from_disk(source.path)
        elif source.path.startswith(HUB):
            loaded = datasets.load_dataset(name, source.subset, revision=commit or revision or None)
        else:
            loaded = datasets.load_dataset(str(folder.resolve()), source.subset)
    except Exception as error:  # the library raises its HTTP client's and Arrow's errors as well as its own
        raise UserError(f"{location} does not load as a Hugging Face dataset: {_first_line(error)}") from None
    if isinstance(loaded, dict):
        splits = [str(split) for split in loaded]
        if location.split not in splits:
            raise UserError(f"{location} has no split {location.split}. Set its `split` to one of {', '.join(splits)}.")
        loaded = loaded[location.split]
    elif source.split:
        raise UserError(f"{location} is a single split, so leave `split` out.")
    return loaded


def _leave_undecoded(feature: Any, media: tuple[type, ...]) -> None:
    """The library would fetch URLs, and decode files before our limits see them."""
    if isinstance(feature, media):
        vars(feature).update(decode=False)
    elif isinstance(feature, dict):
        for inner in feature.values():
            _leave_undecoded(inner, media)
    elif hasattr(feature, "feature"):
        _leave_undecoded(feature.feature, media)


def _numbered(name: str, rows: Iterator[dict[str, Any]], keeps_null_arguments: bool) -> Iterator[Record]:
    """Arrow gives every object of a column the fields of all, so a null field is read as absent."""
    kept = _ARGUMENTS if keeps_null_arguments else ()
    for number, row in enumerate(rows, start=1):
        columns = {}
        for column, value in row.items():
            holds_schemas = meaning_of("column", column) == "tools"
            columns[column] = without_nulls(value, () if holds_schemas else kept)
        yield f"{name}, row {number}", columns


def _first_line(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
