"""Finds whether a model comes with an MTP head, before its weights are read or downloaded."""

from collections.abc import Iterable
from http import HTTPStatus

from mcore_qwen35.weights.hf.table import MTP_PREFIX
from mcore_qwen35.weights.hf.tensor_files import INDEX, NAMED_WEIGHTS, list_tensors, read_header, usual_name
from mcore_qwen35.weights.sources.adapters import ADAPTER_HEAD
from mcore_qwen35.weights.sources.models import ModelSource, fetch, not_from_the_hub
from mcore_qwen35.weights.sources.text_files import read_json_object

_ONLY_WEIGHT_FILE = "model.safetensors"


def has_head(source: ModelSource) -> bool:
    """Qwen3-Next ships a head that its config doesn't mention, so the weights decide where there are any."""
    if source.checkpoint:
        return source.checkpoint.has_mtp
    if source.adapter and (source.adapter / ADAPTER_HEAD).is_file():
        return True
    if not source.has_weights:
        return True
    if source.kind == "hub" and not source.config.get(NAMED_WEIGHTS):
        return _has_head_on_hub(source)
    return _lists_head(list_tensors(source.weights_folder()))


def _has_head_on_hub(source: ModelSource) -> bool:
    """It downloads only the index, and the header of `model.safetensors` if the index lists no head."""
    repository = source.base_name or source.name
    folder = fetch(repository, source.key, (INDEX,))
    weight_map: dict[str, str] = {}
    if (folder / INDEX).is_file():
        weight_map = read_json_object(folder / INDEX, source.key).get("weight_map") or {}
    # If the index is wrong about this, loading refuses the model.
    if _lists_head(weight_map):
        return True

    # `model.safetensors` wins over an index that doesn't list it, which is an older model's.
    shards = set(weight_map.values())
    if _ONLY_WEIGHT_FILE in shards:
        return False
    # With the weights in the cache, there may be no network.
    if (folder / _ONLY_WEIGHT_FILE).is_file():
        return _lists_head(read_header(folder / _ONLY_WEIGHT_FILE))
    if shards and all((folder / shard).is_file() for shard in shards):
        return False

    from huggingface_hub import parse_safetensors_file_metadata
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

    try:
        # The cache names a snapshot's folder for its commit.
        return _lists_head(parse_safetensors_file_metadata(repository, _ONLY_WEIGHT_FILE, revision=folder.name).tensors)
    except Exception as error:
        # A mirror's 404 lacks the header by which the client would raise its `EntryNotFoundError`.
        is_absent = isinstance(error, HfHubHTTPError) and error.response.status_code == HTTPStatus.NOT_FOUND
        if shards and (is_absent or isinstance(error, OfflineModeIsEnabled)):
            return False
        raise not_from_the_hub(repository, source.key, error) from None


def _lists_head(tensor_names: Iterable[str]) -> bool:
    return any(usual_name(name).startswith(MTP_PREFIX) for name in tensor_names)
