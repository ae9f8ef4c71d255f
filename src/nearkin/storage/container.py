"""The npz container: a JSON document and numbered arrays, under a version and a checksum."""

import hashlib
import json
import math
import os
import zipfile
from collections.abc import Sequence
from typing import IO, Any, TypeAlias

from numpy.lib import format as npy

import nearkin
from nearkin._arrays import AnyArray
from nearkin._atomic import replacing
from nearkin.storage.migration import VERSION

ARRAY_KINDS = "biufUSMm"
# What `json` writes and reads. One read from a file may have any shape.
Json: TypeAlias = Any

_FORMAT = "nearkin-model"
_HEADER, _DOCUMENT = "header.json", "model.json"
_MAX_HEADER_BYTES = 4096
_CHECKSUM_PREFIX = b"sha256:"
_DIGEST_CHARACTERS = 64
_READ_BYTES = 1 << 22


class ModelFileError(ValueError):
    """A file that ``nearkin.load`` refuses: damaged, foreign, or written in a newer format."""


def write_container(path: str | os.PathLike[str], document: Json, arrays: Sequence[AnyArray]) -> None:
    header = {"format": _FORMAT, "version": VERSION, "written_by": nearkin.__version__}
    with replacing(path) as draft, draft.open("wb+") as file:
        with zipfile.ZipFile(file, "w") as archive:
            # A bare ZipInfo carries no time of day, so equal models give equal files.
            archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))
            archive.writestr(zipfile.ZipInfo(_DOCUMENT), json.dumps(document, allow_nan=False))
            for number, array in enumerate(arrays):
                with archive.open(zipfile.ZipInfo(f"{number}.npy"), "w", force_zip64=True) as member:
                    portable = array.astype(array.dtype.newbyteorder("<"), order="C", copy=False)
                    npy.write_array(member, portable, version=(1, 0), allow_pickle=False)
            archive.comment = _CHECKSUM_PREFIX + bytes(_DIGEST_CHARACTERS)
        file.write(_digest(file, file.tell()))


def read_container(path: str | os.PathLike[str]) -> tuple[Json, list[AnyArray], int]:
    """The document, the arrays and the format's version. Nothing is allocated beyond what the file holds."""
    name = os.fspath(path)
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if not is_container(file):
            raise ModelFileError(f"{name} is not a nearkin model file.")
        try:
            with zipfile.ZipFile(file) as archive:
                version = _checked_version(archive, name)
                _check_members(archive, size)
                if not archive.comment.startswith(_CHECKSUM_PREFIX) or _digest(file, size) != file.read():
                    raise ValueError("its checksum does not match its content")
                document = json.loads(archive.read(_DOCUMENT))
                count = len(archive.infolist()) - 2
                return document, [_read_array(archive, f"{number}.npy", size) for number in range(count)], version
        except (ModelFileError, MemoryError):
            raise
        except zipfile.BadZipFile as error:
            raise ModelFileError(f"{name} is damaged or cut short ({error}).") from None
        except Exception as error:  # Readers of zip, JSON and npy each fail in many ways on damaged bytes.
            raise ModelFileError(f"{name} is damaged: {error}.") from None


def is_container(file: IO[bytes]) -> bool:
    """Whether a file starts as a model file does: a zip whose first member is the header."""
    start = file.read(30 + len(_HEADER))
    return start.startswith(b"PK\x03\x04") and start.endswith(_HEADER.encode())


def _digest(file: IO[bytes], size: int) -> bytes:
    """The checksum of every byte before the checksum's own place, at which the file is left."""
    digest, left = hashlib.sha256(), size - _DIGEST_CHARACTERS
    file.seek(0)
    while left > 0 and (piece := file.read(min(left, _READ_BYTES))):
        digest.update(piece)
        left -= len(piece)
    file.seek(size - _DIGEST_CHARACTERS)
    return digest.hexdigest().encode()


def _checked_version(archive: zipfile.ZipFile, name: str) -> int:
    """Comes before all else, since a later format may keep its checksum in another way."""
    with archive.open(_HEADER) as member:
        header = json.loads(member.read(_MAX_HEADER_BYTES))
    if not isinstance(header, dict) or header.get("format") != _FORMAT:
        raise ModelFileError(f"{name} is not a nearkin model file.")
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise ValueError("it has no format version")
    if version > VERSION:
        raise ModelFileError(
            f"{name} has format version {version}, which is newer than this nearkin can read (up to version "
            f"{VERSION}). Upgrade nearkin to open it."
        )
    return version


def _check_members(archive: zipfile.ZipFile, size: int) -> None:
    members = archive.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("it has compressed members, which a model file never has")
    if (declared := sum(max(member.file_size, member.compress_size) for member in members)) > size:
        raise ValueError(f"it declares {declared:,} bytes but holds {size:,}")


def _read_array(archive: zipfile.ZipFile, name: str, file_size: int) -> AnyArray:
    with archive.open(name) as member:
        if npy.read_magic(member) != (1, 0):
            raise ValueError(f"{name} has an unknown layout")
        shape, _, dtype = npy.read_array_header_1_0(member)
        if dtype.kind not in ARRAY_KINDS or not dtype.itemsize:
            raise ValueError(f"{name} holds values of type {dtype}, which a model file never has")
        declared, held = math.prod(shape) * dtype.itemsize, archive.getinfo(name).file_size - member.tell()
        # An array of no columns takes no bytes, however many rows it claims.
        if declared != held or (not declared and math.prod(filter(None, shape)) > file_size):
            raise ValueError(f"{name} declares the shape {shape}, of {declared:,} bytes, but holds {held:,}")
        member.seek(0)
        array = npy.read_array(member, allow_pickle=False)
    return array.astype(dtype.newbyteorder("="), order="C", copy=False)
