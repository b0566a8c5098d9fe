"""Reads one chunk of a checkpoint, which is the zip archive that `torch.save` makes of one tensor.

`torch.load` never checks the archive's CRCs. Calling `ZipFile.testzip` and then `torch.load` copies the values twice
and unpickles each chunk, which takes longer than reading it.
"""

import io
import struct
import zipfile
import zlib
from typing import NamedTuple

import torch
from torch import Tensor

_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields that come before the data.
_PICKLE = "data.pkl"
_STORAGE = "data/0"


class _Layout(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    storage_offset: int


class ArchiveReader:
    def __init__(self) -> None:
        # A pickle holds only a dtype, a shape and strides, so a model's chunks have few different ones.
        self._layouts: dict[bytes, _Layout] = {}

    def read(self, archive: io.BytesIO, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        """Returns a view of the archive's bytes. Raises if a record fails its CRC, or it holds another tensor."""
        records = _checked_records(archive)
        pickled = bytes(records[_PICKLE])
        if pickled not in self._layouts:
            archive.seek(0)
            loaded = torch.load(archive, map_location="cpu", weights_only=True)
            self._layouts[pickled] = _Layout(loaded.dtype, loaded.shape, loaded.stride(), loaded.storage_offset())
        layout = self._layouts[pickled]
        if layout.dtype != dtype or layout.shape != shape:
            raise zipfile.BadZipFile("the archive holds another tensor than the index says")
        storage = torch.frombuffer(records[_STORAGE], dtype=dtype)
        return storage.as_strided(shape, layout.strides, layout.storage_offset)


def _checked_records(archive: io.BytesIO) -> dict[str, memoryview]:
    """Returns each record by its name inside the archive's one folder. torch compresses none of them."""
    content = archive.getbuffer()
    records = {}
    for entry in zipfile.ZipFile(archive).infolist():
        try:
            name_length, extra_length = _LOCAL_HEADER.unpack_from(content, entry.header_offset)
        except struct.error:
            raise zipfile.BadZipFile(entry.filename) from None
        start = entry.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        record = content[start : start + entry.file_size]
        if zlib.crc32(record) != entry.CRC:
            raise zipfile.BadZipFile(entry.filename)
        _, _, name = entry.filename.partition("/")
        records[name] = record
    if _PICKLE not in records or _STORAGE not in records:
        raise zipfile.BadZipFile("the archive holds no tensor")
    return records
