"""A pickle machine, for protocols 0 to 5, that builds only descriptions.

The standard library's Unpickler cannot be made safe by `find_class` alone: ten bytes make it allocate gigabytes for
its memo, and a deeply nested key crashes the process.
"""

import codecs
import pickle
import re
import struct
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any, BinaryIO

from weightport.core.errors import FormatError, WeightportError
from weightport.core.limits import MAX_TENSORS, check_limit
from weightport.formats.binary.cursor import SAMPLE_TENSORS, count_ahead
from weightport.formats.pickles.graph import DICT, MALFORMED, ORDERED_DICT, PERSISTENT, SET, Blob, Global, Node, Pickled
from weightport.storage.files import File

# A tensor takes about 30 steps and 8 containers, so each one met raises the allowance by more than that.
_MAX_CONTAINERS, _CONTAINERS_A_TENSOR = 500_000, 20
_MAX_STEPS, _STEPS_A_TENSOR = 5_000_000, 100
_MAX_STACK = 1_000_000
_MAX_MARKS = 10_000
_MAX_INTEGER_BYTES = 1024  # Python refuses to print one of twice that length.
_BLOB_BYTES = 1024
_STEPS_BETWEEN_CHECKS = 10_000
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_TENSOR_KINDS = ("._reconstruct", "._frombuffer", "multiarray.scalar", "._load_from_bytes", "._StorageInfo")
# The last instructions of a torch storage, then of a NumPy array in protocols 4, 2 or 3, and 5.
_TENSOR_END = re.compile(rb"t(?:(?:r....|\x94)Q|(?<=\x94t)\x94b|(?<=r....t)r....b|(?<=h.t)\x94R)", re.DOTALL)


def unpickle(file: File, start: int = 0) -> Pickled:
    """Read the pickle that begins at `start`."""
    stream, size, where = file.stream(), file.size, file.name
    stream.seek(start)
    try:
        return _Machine(file, stream).run()
    except WeightportError:
        raise
    except (EOFError, struct.error, *MALFORMED) as error:
        if isinstance(error, EOFError) or stream.tell() >= size:
            raise FormatError(f"{where} is truncated: its pickle stops short. Download or copy it again.") from error
        raise FormatError(
            f"{where} is damaged: its pickle is malformed before byte {stream.tell():,}. Get a fresh copy."
        ) from error


class _Stop(Exception):
    pass


class _Machine:
    def __init__(self, file: File, stream: BinaryIO) -> None:
        self._file, self._size, self._where = file, file.size, file.name
        self._stream, self._read = stream, stream.read
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: list[Any] = []
        self._persistent: list[Node] = []
        self._containers = self._tensors = 0
        self._has_counted_ahead = False
        self._line_end = b""

    def run(self) -> Pickled:
        read, operations = self._read, self._value_operations() | self._structure_operations()
        steps = 0
        try:
            while True:
                for _ in repeat(None, _STEPS_BETWEEN_CHECKS):
                    operations[read(1)]()
                steps += _STEPS_BETWEEN_CHECKS
                self._check_limits(steps)
        except _Stop:
            return Pickled(self._stack.pop(), self._persistent, self._tensors, self._where, self._stream.tell())

    def _check_limits(self, steps: int) -> None:
        tensors, where = self._tensors, self._where
        if tensors >= SAMPLE_TENSORS and not self._has_counted_ahead:
            self._has_counted_ahead = True
            count_ahead(self._stream, self._size, _TENSOR_END, where)
        check_limit(tensors, MAX_TENSORS, "tensors", where)
        check_limit(len(self._marks), _MAX_MARKS, "levels of nesting", where)
        check_limit(len(self._stack), _MAX_STACK, "unfinished values in a pickle", where)
        check_limit(self._containers, _MAX_CONTAINERS + _CONTAINERS_A_TENSOR * tensors, "pickled containers", where)
        check_limit(steps, _MAX_STEPS + _STEPS_A_TENSOR * tensors, "pickle instructions", where)

    def _value_operations(self) -> dict[bytes, Callable[[], object]]:
        push, read, line, sized = self._stack.append, self._read, self._line, self._sized
        return {
            pickle.NONE: partial(push, None),
            pickle.NEWTRUE: partial(push, True),
            pickle.NEWFALSE: partial(push, False),
            pickle.EMPTY_TUPLE: partial(push, ()),
            pickle.BININT1: lambda: push(read(1)[0]),
            pickle.BININT2: lambda: push(int.from_bytes(read(2), "little")),
            pickle.BININT: lambda: push(int.from_bytes(read(4), "little", signed=True)),
            pickle.LONG1: lambda: push(self._integer(sized(1))),
            pickle.LONG4: lambda: push(self._integer(sized(4))),
            pickle.INT: lambda: push(text == b"01" if (text := line()) in (b"00", b"01") else int(text)),
            pickle.LONG: lambda: push(int(line().removesuffix(b"L"))),
            pickle.BINFLOAT: lambda: push(struct.unpack(">d", read(8))[0]),
            pickle.FLOAT: lambda: push(float(line())),
            pickle.SHORT_BINUNICODE: lambda: push(sized(1).decode("utf-8", "surrogatepass")),
            pickle.BINUNICODE: lambda: push(sized(4).decode("utf-8", "surrogatepass")),
            pickle.BINUNICODE8: lambda: push(sized(8).decode("utf-8", "surrogatepass")),
            pickle.UNICODE: lambda: push(line().decode("raw-unicode-escape")),
            pickle.SHORT_BINSTRING: lambda: push(_python_2_string(sized(1))),
            pickle.BINSTRING: lambda: push(_python_2_string(sized(4))),
            pickle.STRING: lambda: push(_python_2_string(codecs.escape_decode(line()[1:-1])[0])),
            pickle.SHORT_BINBYTES: lambda: push(sized(1)),
            pickle.BINBYTES: lambda: push(self._bytes(4)),
            pickle.BINBYTES8: lambda: push(self._bytes(8)),
            pickle.BYTEARRAY8: lambda: push(self._bytes(8)),
            pickle.GLOBAL: lambda: self._make(_global(line().decode(), line().decode())),
            pickle.STACK_GLOBAL: lambda: self._make(_global(*self._take(2))),
        }

    def _structure_operations(self) -> dict[bytes, Callable[[], object]]:
        stack, marks, memo, read = self._stack, self._marks, self._memo, self._read
        push, pop, make, take, marked = stack.append, stack.pop, self._make, self._take, self._marked
        return {
            pickle.PROTO: partial(read, 1),
            pickle.FRAME: partial(read, 8),
            pickle.STOP: self._stop,
            pickle.MARK: lambda: marks.append(len(stack)),
            pickle.POP: lambda: marks.pop() if marks and marks[-1] == len(stack) else pop(),
            pickle.POP_MARK: marked,
            pickle.DUP: lambda: push(stack[-1]),
            pickle.MEMOIZE: lambda: memo.append(stack[-1]),
            pickle.BINPUT: partial(self._put, 1),
            pickle.LONG_BINPUT: partial(self._put, 4),
            pickle.PUT: partial(self._put, 0),
            pickle.BINGET: lambda: push(memo[read(1)[0]]),
            pickle.LONG_BINGET: lambda: push(memo[int.from_bytes(read(4), "little")]),
            pickle.GET: lambda: push(memo[int(self._line())]),
            pickle.TUPLE: lambda: make(tuple(marked())),
            pickle.TUPLE1: lambda: make((pop(),)),
            pickle.TUPLE2: lambda: make((pop(-2), pop())),
            pickle.TUPLE3: lambda: make((pop(-3), pop(-2), pop())),
            pickle.EMPTY_LIST: lambda: make([]),
            pickle.LIST: lambda: make(marked()),
            pickle.APPEND: lambda: self._append([pop()]),
            pickle.APPENDS: lambda: self._append(marked()),
            pickle.EMPTY_SET: lambda: make(Node(SET)),
            pickle.FROZENSET: lambda: make(Node("builtins.frozenset", (marked(),))),
            pickle.ADDITEMS: lambda: self._append(marked()),
            pickle.EMPTY_DICT: lambda: make(Node(DICT)),
            pickle.DICT: lambda: self._dict(marked()),
            pickle.SETITEM: lambda: self._set(take(2)),
            pickle.SETITEMS: lambda: self._set(marked()),
            pickle.REDUCE: lambda: self._call(pop(-2), pop(), False),
            pickle.NEWOBJ: lambda: self._call(pop(-2), pop(), True),
            pickle.NEWOBJ_EX: lambda: self._call_with_keywords(*take(3)),
            pickle.OBJ: lambda: self._call((values := marked())[0], tuple(values[1:]), True),
            pickle.INST: lambda: self._call(
                _global(self._line().decode(), self._line().decode()), tuple(marked()), True
            ),
            pickle.BUILD: self._build,
            pickle.BINPERSID: self._persistent_id,
        }

    def _sized(self, width: int) -> bytes:
        """Bytes that follow their length."""
        length = int.from_bytes(self._read(width), "little")
        if length > 0xFF and length > self._size - self._stream.tell():
            raise EOFError
        return self._read(length)

    def _bytes(self, width: int) -> bytes | Blob:
        length = int.from_bytes(self._read(width), "little")
        if length < _BLOB_BYTES:
            return self._read(length)
        start = self._stream.tell()
        if length > self._size - start:
            raise EOFError
        self._stream.seek(start + length)
        return Blob(self._file, start, length)

    def _line(self) -> bytes:
        line = self._stream.readline()
        # Python 2 on Windows wrote protocol 0 in text mode. A pickle's first line is never the user's text.
        self._line_end = self._line_end or (b"\r\n" if line.endswith(b"\r\n") else b"\n")
        if not line.endswith(self._line_end):
            raise ValueError("a line has no end")
        return line.removesuffix(self._line_end)

    def _integer(self, data: bytes) -> int:
        check_limit(len(data), _MAX_INTEGER_BYTES, "bytes in an integer", self._where)
        return int.from_bytes(data, "little", signed=True)

    def _make(self, container: object) -> None:
        self._containers += 1
        self._stack.append(container)

    def _take(self, count: int) -> list[Any]:
        return [self._stack.pop(position) for position in range(-count, 0)]

    def _marked(self) -> list[Any]:
        start = self._marks.pop()
        values = self._stack[start:]
        del self._stack[start:]
        return values

    def _put(self, width: int) -> None:
        """Remember the top of the stack under a number of `width` bytes, or else on a line of text."""
        memo = self._memo
        index = int.from_bytes(self._read(width), "little") if width else int(self._line())
        if index == len(memo):
            memo.append(self._stack[-1])
            return
        # Some picklers skip numbers, but none has more of them than bytes.
        check_limit(index, min(self._stream.tell(), _MAX_STEPS) + 0xFF, "memo entries", self._where)
        memo.extend(repeat(None, index + 1 - len(memo)))
        memo[index] = self._stack[-1]

    def _append(self, items: list[Any]) -> None:
        target = self._stack[-1]
        if type(target) is list:
            target += items
        elif target.items:
            target.items += items
        else:
            target.items = items

    def _set(self, entries: list[Any]) -> None:
        target = self._stack[-1]
        if len(entries) % 2:
            raise ValueError("a key has no value")
        if target.entries:
            target.entries += entries
        else:
            target.entries = entries

    def _dict(self, entries: list[Any]) -> None:
        self._make(Node(DICT))
        self._set(entries)

    def _call(self, callee: Any, args: Any, is_instance: bool) -> None:
        if type(args) is not tuple:
            raise TypeError("arguments must be a tuple")
        kind = callee.name if type(callee) is Global else "object"
        if kind == "copyreg._reconstructor":  # How protocols 0 and 1 spell NEWOBJ.
            cls, _, content = args
            self._call(cls, () if content is None else (content,), True)
            return
        if args and kind == ORDERED_DICT:  # Python 2 passed it a list of pairs.
            self._containers += len(args[0])
            self._check_limits(0)
            self._dict([part for key, value in args[0] for part in (key, value)])
            return
        self._tensors += kind.endswith(_TENSOR_KINDS)
        self._make(Node(kind, args, is_instance))

    def _call_with_keywords(self, callee: Any, args: Any, keywords: Any) -> None:
        self._call(callee, (args, keywords), True)

    def _build(self) -> None:
        state = self._stack.pop()
        self._stack[-1].state = state

    def _persistent_id(self) -> None:
        identifier = self._stack.pop()
        if type(identifier) is not tuple:
            raise TypeError("a persistent id must be a tuple")
        if identifier[0] == "module":  # Legacy torch files keep a class with its source code.
            self._stack.append(identifier[1])
            return
        self._tensors += 1
        self._persistent.append(Node(PERSISTENT, identifier))
        self._stack.append(self._persistent[-1])

    def _stop(self) -> None:
        raise _Stop


def _global(module: str, name: str) -> Global:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > 1000:
        raise ValueError("not a name")
    return Global(f"{_PYTHON_2_MODULES.get(module, module)}.{name}")


def _python_2_string(data: bytes) -> str | bytes:
    """Python 2 had one type for text and for bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
