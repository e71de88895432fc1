"""What an HDF5 file holds. h5py finds the datasets; those that lie plainly in the file are then read without it."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import prod
from typing import Any

import numpy as np

from weightport.core.dtypes import DTYPES, DType
from weightport.core.errors import FormatError, WeightportError
from weightport.core.limits import MAX_DEPTH, MAX_TENSORS, check_limit
from weightport.core.optional import require
from weightport.formats.common import attribute_text, check_size
from weightport.formats.hdf5.heaps import CheckedStream
from weightport.storage.checksums import Checksum
from weightport.storage.files import File
from weightport.tensors.derived import External
from weightport.tensors.extras import Opaque
from weightport.tensors.strided import check_shape, stored
from weightport.tensors.tensor import Tensor

# How NetCDF ties variables to dimensions. The values mean nothing outside the file, so they are not read.
_NETCDF_LINKS = {b"DIMENSION_LIST", b"REFERENCE_LIST", b"_Netcdf4Coordinates", b"_Netcdf4Dimid"}
_MAX_TEXTS = 10_000  # A dataset of more strings than this is listed, not read.


class Contents:
    """The datasets of one file and the attributes of its objects, by HDF5 path. `checksum` guards the whole file."""

    def __init__(self, file: File, checksum: Checksum | None = None) -> None:
        self._h5py = require("h5py", extra="hdf5", purpose=f"{file.name}, an HDF5 file,")
        self._file, self._checksum = file, checksum
        self._needs_library = False
        self._elements: dict[bytes, tuple[DType | None, np.dtype, bool]] = {}
        self.datasets: dict[str, Any] = {}
        self.attributes: dict[str, dict[str, str]] = {}
        self.groups: list[str] = []
        self._stream = CheckedStream(file)
        with self._explained("it"):
            # Through a file object, so that the library can reach no path.
            self._root = self._h5py.File(self._stream, "r")
        # Left to the library's own exit handler, the file object would be called after Python has ended.
        self.close = weakref.finalize(self, self._root.close)
        try:
            self._walk()
        except BaseException:
            self.close()
            raise
        self._stream.is_checking = False
        if not self._needs_library:
            self.close()

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except WeightportError:
            raise
        except (OSError, RuntimeError, ValueError, TypeError, LookupError, OverflowError, MemoryError) as error:
            state = "truncated" if "truncated" in str(error) else "damaged, closed or compressed by a plugin"
            raise FormatError(f"{self._file.name} is {state}: HDF5 cannot read {what}: {error}.") from error

    def _walk(self) -> None:
        """Level by level, so that too many objects are counted before they are opened."""
        with self._explained("its tree"):
            root = self._h5py.h5o.open(self._root.id, b"/")
            self._read_attributes("", root)
            level, seen, count = {"": root}, {self._h5py.h5o.get_info(root).addr}, 0
            for depth in itertools.count(1):
                count += sum(map(len, level.values()))
                check_limit(count, MAX_TENSORS, "HDF5 objects", self._file.name)
                check_limit(depth, MAX_DEPTH + 1, "levels of nesting", self._file.name)
                level = dict(inner for pair in level.items() for inner in self._read_group(*pair, seen))
                if not level:
                    break
        self.datasets = dict(sorted(self.datasets.items(), key=lambda item: item[0].split("/")))

    def _read_group(self, prefix: str, group: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
        """Read a group's datasets, and give the groups in it whose addresses were not `seen` before."""
        h5py, links = self._h5py, list[tuple[bytes, int, int]]()
        group.links.iterate(lambda link, info: links.append((link, info.type, info.u)), info=True)
        for link, kind, address in links:
            path = prefix + link.decode(errors="backslashreplace")
            if kind == h5py.h5l.TYPE_SOFT:
                self.datasets[path] = Opaque("HDF5 soft link")
                continue
            if kind != h5py.h5l.TYPE_HARD or b"/" in link:
                raise self._outside(path, "a link to another file")
            with self._explained(repr(path)):
                node = h5py.h5o.open(group, link)
                self._read_attributes(path, node)
                if isinstance(node, h5py.h5d.DatasetID):
                    self.datasets[path] = self._dataset(path, node)
                    continue
            if isinstance(node, h5py.h5g.GroupID) and address in seen:
                self.datasets[path] = Opaque("second HDF5 link to a group")
            elif isinstance(node, h5py.h5g.GroupID):
                seen.add(address)
                self.groups.append(path)
                yield f"{path}/", node

    def _read_attributes(self, path: str, node: Any) -> None:
        if not self._h5py.h5a.get_num_attrs(node):
            return
        keys: list[bytes] = []
        self._h5py.h5a.iterate(node, keys.append)
        attributes = self._h5py.AttributeManager(self._h5py.HLObject(node))
        texts = self.attributes[path] = {}
        for key in keys:
            with suppress(TypeError):  # NumPy has no type for some values.
                texts[attribute_text(key)] = "" if key in _NETCDF_LINKS else attribute_text(attributes[key])

    def _dataset(self, path: str, node: Any) -> Tensor | Opaque | str | list[Any]:
        h5py, name, shape = self._h5py, path.replace("/", "."), node.shape
        type, dtype, is_plain = self._element(path, node.get_type())
        if shape is not None and type is not None:
            check_shape(shape, self._file.name, name)
            if is_plain and (size := node.get_storage_size()) and (offset := node.get_offset()) is not None:
                check_size(shape, type, size, self._file.name, name)
                big_endian = dtype.byteorder == ">"
                return stored(self._file, name, offset, shape, type, checksum=self._checksum, big_endian=big_endian)
        settings = node.get_create_plist()
        if settings.get_external_count() or settings.get_layout() == h5py.h5d.VIRTUAL:
            raise self._outside(path, "stored in another file")
        if shape is None or type is None:
            return self._other(node)
        self._needs_library = True
        chunk = settings.get_chunk() if settings.get_layout() == h5py.h5d.CHUNKED else None
        return External(partial(self._fetch, path, node), shape, type, chunk=chunk, fallible=True)

    def _element(self, path: str, stored_type: Any) -> tuple[DType | None, np.dtype, bool]:
        """Our type for a dataset's, NumPy's, and whether the library would read its bytes as they are."""
        key = stored_type.encode()
        if key in self._elements:
            return self._elements[key]
        dtype = stored_type.dtype
        if dtype.kind == "V":
            # Keras stores the types that HDF5 lacks as opaque bytes; its older files do not say which.
            type = DTYPES.get(self.attributes.get(path, {}).get("dtype", "bfloat16"))
            return type if type and not type.is_native and dtype == np.dtype(f"V{type.itemsize}") else None, dtype, True
        type = DTYPES.get(dtype.name)
        # The library converts floats of unusual layouts and integers with spare bits.
        is_plain = type is not None and stored_type == self._h5py.h5t.py_create(dtype, logical=True)
        return self._elements.setdefault(key, (type, dtype, is_plain))

    def _other(self, node: Any) -> Any:
        text = self._h5py.check_string_dtype(node.dtype)
        if node.shape is None or text is None or prod(node.shape) * max(1, node.dtype.itemsize >> 10) > _MAX_TEXTS:
            return Opaque("HDF5 dataset")
        if text.length is None and (offset := node.get_offset()) is not None:
            self._stream.check_references(offset, prod(node.shape))
        return np.asarray(self._h5py.Dataset(node).asstr("utf-8", "backslashreplace")[()]).tolist()

    def _fetch(self, path: str, node: Any, slices: tuple[slice, ...]) -> np.ndarray:
        with self._explained(repr(path)):
            return self._h5py.Dataset(node)[slices or ...]

    def _outside(self, path: str, how: str) -> FormatError:
        return FormatError(
            f"{self._file.name}: {path!r} is {how}, which is never followed. "
            "If you trust it, gather everything into one file with h5repack."
        )
