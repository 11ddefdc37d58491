"""A GGUF file's metadata and tensors: read without trusting its header, copied with some tensors replaced, or new."""

import contextlib
import functools
import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from hf_quzo.errors import QuZOError

TASK_KEY = "quzo.task"
MAX_ENTRIES = 100_000  # tensors or keys
MAX_HEADER_BYTES = 2**28  # all that comes before the tensors
_CHUNK = 2**24
_UINT32 = 4
_STRING = 8
_LFS_POINTER = b"version https://git-lfs"
NamedTensor = tuple[str, np.ndarray, str]  # its name, its bytes or values, and its type


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies."""

    type: Any  # a gguf.GGMLQuantizationType
    shape: tuple[int, ...]  # as torch has it
    path: Path
    start: int
    size: int

    def read(self) -> np.ndarray:
        """Its bytes, with a row for each of its rows."""
        return np.fromfile(self.path, np.uint8, self.size, offset=self.start).reshape(math.prod(self.shape[:-1]), -1)


class MappedFiles:
    """Tensors that stay in their files. Writing to one copies the pages that it touches, and the file never changes.

    Each file is mapped once, since a mapping holds it open and a Mac lets a process open few.
    """

    def __init__(self) -> None:
        self._files: dict[Path, np.ndarray] = {}

    def view(self, tensor: Stored) -> np.ndarray:
        """As `Stored.read`."""
        if tensor.path not in self._files:
            self._files[tensor.path] = np.memmap(tensor.path, np.uint8, mode="c")
        data = self._files[tensor.path][tensor.start : tensor.start + tensor.size]
        return data.reshape(math.prod(tensor.shape[:-1]), -1)


class GGUFFile:
    """The parts of a split file count as one."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, Stored] = {}
        self._entries: dict[str, bytes] = {}  # each key with its value, as the file spells them
        self._stamps: dict[Path, tuple[int, int]] = {}
        self._read_part(self.path)
        count = self.metadata.get("split.count", 1)
        if isinstance(count, int) and count > 1:
            self._read_other_parts(count)

    def copy_to(
        self, path: Path, replacement: Callable[[str], np.ndarray | None], added: Mapping[str, str | int]
    ) -> None:
        """Write one file with the same metadata, that of `added` too, and each tensor's `replacement` if it has one."""
        if any(not part.is_file() or _stamp(part) != stamp for part, stamp in self._stamps.items()):
            raise QuZOError(f"{self.path} has changed or moved since it was opened. Put it back, and save again.")
        entries = {key: entry for key, entry in self._entries.items() if not key.startswith("split.")}
        entries |= {key: _entry(key, value) for key, value in added.items()}
        alignment = self.metadata.get("general.alignment", 32)
        offset = 0
        with path.open("wb") as file:
            file.write(struct.pack("<4sIQQ", b"GGUF", self._version, len(self.tensors), len(entries)))
            file.writelines(entries.values())
            for name, tensor in self.tensors.items():
                dims = tensor.shape[::-1]
                file.write(_string(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, tensor.type, offset))
                offset += tensor.size + -tensor.size % alignment
            file.write(bytes(-file.tell() % alignment))
            for name, tensor in self.tensors.items():
                data = replacement(name)
                file.writelines(_chunks(tensor) if data is None else [np.ascontiguousarray(data).data])
                file.write(bytes(-tensor.size % alignment))

    def _read_other_parts(self, count: int) -> None:
        found = re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", self.path.name)
        if not found or self.metadata.get("split.no"):
            raise QuZOError(
                f"{self.path} is one of {count} parts. Give the first, named NAME-00001-of-{count:05}.gguf."
            )
        for number in range(2, count + 1):
            part = self.path.with_name(f"{found[1]}-{number:05}-of-{found[2]}.gguf")
            if not part.is_file():
                raise QuZOError(f"{part} is missing. Put all {count} parts of the model in one folder.")
            self._read_part(part)

    def _read_part(self, path: Path) -> None:
        with path.open("rb") as file, _as_damage(path):
            self._version = _check_opening(file, path)
            reader = _reader_class()(path)
            for tensor in reader.tensors:
                shape = tuple(map(int, tensor.shape[::-1]))
                if tensor.data_offset + tensor.n_bytes > len(reader.data) or math.prod(shape) != tensor.n_elements:
                    raise ValueError(f"{tensor.name} runs past its end")
                self.tensors[tensor.name] = Stored(tensor.tensor_type, shape, path, tensor.data_offset, tensor.n_bytes)
            if path == self.path:
                for field in list(reader.fields.values())[3:]:  # after the header's own three
                    self._entries[field.name] = b"".join(part.tobytes() for part in field.parts)
                    self.metadata[field.name] = _value(field)
        self._stamps[path] = _stamp(path)


def write_gguf(path: Path, architecture: str, metadata: Mapping[str, Any], tensors: Iterable[NamedTensor]) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, architecture)
    adders: dict[type, Any] = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in metadata.items():
        adders[type(value)](key, value)
    for name, data, kind in tensors:
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _check_opening(file: BinaryIO, path: Path) -> int:
    opening = file.read(24)
    if opening.startswith(_LFS_POINTER):
        raise QuZOError(
            f"{path} is a Git LFS pointer, and not the model. Run `git lfs pull` in its repository, or get the file "
            "with `hf download`."
        )
    if not opening.startswith(b"GGUF"):
        raise QuZOError(f"{path} is not a GGUF file. Give one, or a model's folder or Hub id.")
    version, tensors, keys = struct.unpack("<IQQ", opening[4:])
    if version not in (2, 3):
        raise QuZOError(
            f"{path} is damaged, big-endian or of a GGUF version other than 2 and 3. Convert the model again."
        )
    if max(tensors, keys) > MAX_ENTRIES:
        raise ValueError(f"its header claims {tensors:,} tensors and {keys:,} keys")
    return version


@functools.cache
def _reader_class() -> Any:
    import gguf

    class Reader(gguf.GGUFReader):
        """gguf's reader makes arrays of every token, which takes it seconds and hundreds of megabytes, and it believes
        any length. Here an array of the metadata stays one piece."""

        def _get_field_parts(self, start: int, kind: int) -> Any:
            if start > MAX_HEADER_BYTES:
                raise ValueError("its header claims an absurd size")
            if kind != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(start, kind)
            _, end = _array_at(self.data[:MAX_HEADER_BYTES].data, start)
            return end - start, [self.data[start:end]], [0], [gguf.GGUFValueType.ARRAY]

    return Reader


def _array_at(data: Any, start: int) -> tuple[list[Any], int]:
    """Its items, and where it ends."""
    import gguf

    kind, count = struct.unpack_from("<IQ", data, start)
    at = start + 12
    if count > min(len(data) - at, 100 * MAX_ENTRIES):
        raise ValueError(f"its header claims a list of {count:,} items")
    if kind != gguf.GGUFValueType.STRING:
        items = np.frombuffer(data, gguf.GGUFReader.gguf_scalar_to_np[kind], count, at)
        return items.tolist(), at + items.nbytes
    texts = []
    for _ in range(count):
        (length,) = struct.unpack_from("<Q", data, at)
        texts.append(str(data[at + 8 : at + 8 + length], "utf-8", "replace"))
        at += 8 + length
    return texts, at


def _value(field: Any) -> Any:
    return _array_at(field.parts[-1].data, 0)[0] if field.types[0].name == "ARRAY" else field.contents()


@contextlib.contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        with np.errstate(over="ignore"):
            yield
    except QuZOError:
        raise
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise QuZOError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from None


def _chunks(tensor: Stored) -> Iterator[bytes]:
    with tensor.path.open("rb") as file:
        file.seek(tensor.start)
        yield from (file.read(min(_CHUNK, tensor.size - done)) for done in range(0, tensor.size, _CHUNK))


def _entry(key: str, value: str | int) -> bytes:
    if isinstance(value, str):
        return _string(key) + struct.pack("<I", _STRING) + _string(value)
    return _string(key) + struct.pack("<II", _UINT32, value)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns
