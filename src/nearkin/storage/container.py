"""The npz container: a JSON document and numbered arrays, under a version and a checksum."""

import contextlib
import hashlib
import json
import math
import os
import struct
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, TypeAlias

import numpy as np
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
_READ_BYTES = 1 << 20
_NAME_LENGTH_AT = 26


class ModelFileError(ValueError):
    """A file that ``nearkin.load`` refuses: damaged, foreign, or written in a newer format."""

    __module__ = "nearkin"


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
                with _checksum_verified(path, size, archive.comment):
                    document = json.loads(archive.read(_DOCUMENT))
                    count = len(archive.infolist()) - 2
                    arrays = [_read_array(archive, file, f"{number}.npy", size) for number in range(count)]
                return document, arrays, version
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


@contextlib.contextmanager
def _checksum_verified(path: str | os.PathLike[str], size: int, comment: bytes) -> Iterator[None]:
    """Hashing takes as long as reading, so it runs beside it. A mismatch explains any error, and takes its place."""
    with open(path, "rb") as file, ThreadPoolExecutor(1) as pool:
        digest = pool.submit(_digest, file, size)
        try:
            yield
        finally:
            if comment != _CHECKSUM_PREFIX + digest.result():
                raise ValueError("its checksum does not match its content")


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


def _read_array(archive: zipfile.ZipFile, file: IO[bytes], name: str, file_size: int) -> AnyArray:
    with archive.open(name) as member:
        if npy.read_magic(member) != (1, 0):
            raise ValueError(f"{name} has an unknown layout")
        shape, is_fortran, dtype = npy.read_array_header_1_0(member)
        if dtype.kind not in ARRAY_KINDS or not dtype.itemsize:
            raise ValueError(f"{name} holds values of type {dtype}, which a model file never has")
        declared, held = math.prod(shape) * dtype.itemsize, archive.getinfo(name).file_size - member.tell()
        # An array of no columns takes no bytes, however many rows it claims.
        if declared != held or (not declared and math.prod(filter(None, shape)) > file_size):
            raise ValueError(f"{name} declares the shape {shape}, of {declared:,} bytes, but holds {held:,}")
        # zipfile would copy the values twice, and sum them once more. They follow the member's name and extra field.
        file.seek(archive.getinfo(name).header_offset + _NAME_LENGTH_AT)
        file.seek(sum(struct.unpack("<HH", file.read(4))) + member.tell(), os.SEEK_CUR)
        array = np.fromfile(file, dtype, math.prod(shape)).reshape(shape, order="F" if is_fortran else "C")
    return array.astype(dtype.newbyteorder("="), order="C", copy=False)
