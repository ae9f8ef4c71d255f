"""The container of a model file: an uncompressed zip of a JSON document and numbered arrays, with a checksum.

NumPy can open it as an npz file. Each array starts on a cache line, so it can be used where it lies in a memory map.
"""

import hashlib
import json
import math
import mmap
import os
import struct
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.lib import format as npy

import nearkin
from nearkin._arrays import AnyArray
from nearkin._atomic import replacing
from nearkin.storage.migration import VERSION

ARRAY_KINDS = "biufUSMm"
# This is whatever `json` writes and reads. A document from a file may have any shape.
Json: TypeAlias = Any

_FORMAT = "nearkin-model"
_HEADER, _DOCUMENT = "header.json", "model.json"
_MAX_HEADER_BYTES = 4096
_CHECKSUM_PREFIX = b"sha256:"
_DIGEST_CHARACTERS = 64
_READ_BYTES = 1 << 20
# A member of a zip starts with a header of this length, which ends with the lengths of its name and its extra field.
_MEMBER_HEADER_BYTES = 30
_ALIGNMENT = 64
# zipfile puts the sizes of a large member into an extra field of this length.
_ZIP64_FIELD_BYTES = 20
# This kind of extra field is the usual one for padding, and readers skip it.
_PADDING_FIELD = 0xD935


class ModelFileError(ValueError):
    """A file that ``nearkin.load`` refuses: damaged, foreign, or written in a newer format."""

    __module__ = "nearkin"


class _MappedFile(mmap.mmap):
    """A model file in memory that processes share. Its type tells its arrays from those of the user's own maps."""


def write_container(path: str | os.PathLike[str], document: Json, arrays: Sequence[AnyArray]) -> None:
    """Write a new file and move it into place, so that whoever has the old one open or mapped keeps that."""
    header = {"format": _FORMAT, "version": VERSION, "written_by": nearkin.__version__}
    with replacing(path) as draft, draft.open("wb+") as file:
        with zipfile.ZipFile(file, "w") as archive:
            # A bare ZipInfo carries no time of day, so equal models give equal files.
            archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))
            archive.writestr(zipfile.ZipInfo(_DOCUMENT), json.dumps(document, allow_nan=False))
            for number, array in enumerate(arrays):
                with archive.open(_aligned_member(f"{number}.npy", file.tell()), "w", force_zip64=True) as member:
                    portable = array.astype(array.dtype.newbyteorder("<"), order="C", copy=False)
                    npy.write_array(member, portable, version=(1, 0), allow_pickle=False)
            archive.comment = _CHECKSUM_PREFIX + bytes(_DIGEST_CHARACTERS)
        file.write(_digest(file, file.tell()))


def read_container(path: str | os.PathLike[str], *, mapped: bool = False) -> tuple[Json, list[AnyArray], int]:
    """Return the document, the arrays and the format's version. Nothing is allocated beyond what the file holds.

    If ``mapped``, the arrays are read-only views of the file. The path is opened only once, since another file may
    take its place at any moment.
    """
    name = os.fspath(path)
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if not is_container(file):
            raise ModelFileError(f"{name} is not a nearkin model file.")
        try:
            with zipfile.ZipFile(file) as archive:
                version = _checked_version(archive, name)
                _check_members(archive, size)
                return *_checked_content(archive, file, mapped), version
        except (ModelFileError, MemoryError):
            raise
        except zipfile.BadZipFile as error:
            raise ModelFileError(f"{name} is damaged or cut short ({error}).") from None
        except Exception as error:  # Readers of zip, JSON and npy each fail in many ways on damaged bytes.
            raise ModelFileError(f"{name} is damaged: {error}.") from None


def is_mapped(array: object) -> bool:
    """Tell whether an array is a view of a mapped model file."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, _MappedFile)


def is_container(file: IO[bytes]) -> bool:
    """Tell whether a file starts as a model file does, which is as a zip whose first member is the header."""
    start = file.read(_MEMBER_HEADER_BYTES + len(_HEADER))
    return start.startswith(b"PK\x03\x04") and start.endswith(_HEADER.encode())


def _aligned_member(name: str, offset: int) -> zipfile.ZipInfo:
    """Describe a member that starts at ``offset``, padded so that its content is aligned. NumPy pads its own header."""
    member = zipfile.ZipInfo(name)
    field_header = struct.Struct("<HH")
    padding = -(offset + _MEMBER_HEADER_BYTES + len(name) + field_header.size + _ZIP64_FIELD_BYTES) % _ALIGNMENT
    member.extra = field_header.pack(_PADDING_FIELD, padding) + bytes(padding)
    return member


def _checked_content(archive: zipfile.ZipFile, file: IO[bytes], mapped: bool) -> tuple[Json, list[AnyArray]]:
    """Read the document and the arrays while another thread hashes the file, since both take about as long."""
    content = _MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
    with ThreadPoolExecutor(1) as pool:
        digest = pool.submit(hashlib.sha256, memoryview(content)[:-_DIGEST_CHARACTERS])
        try:
            document = json.loads(archive.read(_DOCUMENT))
            n_arrays = len(archive.infolist()) - 2  # The other members are the header and the document.
            names = [f"{number}.npy" for number in range(n_arrays)]
            return document, [_read_array(archive, content, name, mapped) for name in names]
        finally:
            # A mismatch explains any other error, and so takes its place.
            if archive.comment != _CHECKSUM_PREFIX + digest.result().hexdigest().encode():
                raise ValueError("its checksum does not match its content")


def _digest(file: IO[bytes], size: int) -> bytes:
    """Hash every byte before the checksum's own place, and leave the file at that place."""
    digest, left = hashlib.sha256(), size - _DIGEST_CHARACTERS
    file.seek(0)
    while left > 0 and (piece := file.read(min(left, _READ_BYTES))):
        digest.update(piece)
        left -= len(piece)
    file.seek(size - _DIGEST_CHARACTERS)
    return digest.hexdigest().encode()


def _checked_version(archive: zipfile.ZipFile, name: str) -> int:
    """The version is checked before all else, since a later format may keep its checksum in another way."""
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


def _read_array(archive: zipfile.ZipFile, content: _MappedFile, name: str, mapped: bool) -> AnyArray:
    with archive.open(name) as member:
        if npy.read_magic(member) != (1, 0):
            raise ValueError(f"{name} has an unknown layout")
        shape, is_fortran, dtype = npy.read_array_header_1_0(member)
        if dtype.kind not in ARRAY_KINDS or not dtype.itemsize:
            raise ValueError(f"{name} holds values of type {dtype}, which a model file never has")
        declared, held = math.prod(shape) * dtype.itemsize, archive.getinfo(name).file_size - member.tell()
        # An array of no columns takes no bytes however many rows it claims, so the file's size is the limit.
        is_empty_but_huge = not declared and math.prod(length for length in shape if length) > len(content)
        if declared != held or is_empty_but_huge:
            raise ValueError(f"{name} declares the shape {shape}, of {declared:,} bytes, but holds {held:,}")
        # The values are taken straight from the file, since zipfile would copy them twice and checksum them again.
        name_at = archive.getinfo(name).header_offset + _MEMBER_HEADER_BYTES
        name_bytes, extra_bytes = struct.unpack_from("<HH", content, name_at - 4)
        offset = name_at + name_bytes + extra_bytes + member.tell()
    view: AnyArray = np.ndarray(shape, dtype, content, offset, order="F" if is_fortran else "C")
    return view.astype(dtype.newbyteorder("="), order="C", copy=not (mapped and view.flags.aligned))
