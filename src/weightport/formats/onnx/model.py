"""Finding the weights in a model: its graph's initializers, and those inside its nodes."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial

from weightport.core.errors import FormatError
from weightport.core.limits import MAX_DEPTH, check_limit
from weightport.formats.binary import protobuf
from weightport.formats.binary.cursor import Cursor
from weightport.formats.binary.protobuf import Field
from weightport.formats.common import open_named
from weightport.formats.onnx.tensors import Initializer, parse_initializer, parse_pair, tensor_of
from weightport.formats.request import Request
from weightport.storage.files import File
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.extras import Extras, Opaque
from weightport.tensors.strided import Stored
from weightport.tensors.tensor import Tensor

# Field numbers in ModelProto, GraphProto, NodeProto and AttributeProto.
_IR_VERSION, _GRAPH, _OPSET, _PROPERTY = 1, 7, 8, 14
_MODEL_TEXTS = {2: "producer_name", 3: "producer_version"}
_NODE, _INITIALIZER, _SPARSE_INITIALIZER = 1, 5, 15
_OUTPUT, _OP_TYPE, _ATTRIBUTE = 2, 4, 5
_ATTRIBUTE_NAME, _VALUE, _SUBGRAPH = 1, 5, 6

# What stands before and after the name of the usual initializer: its length, shape and type; the length of its bytes.
_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_BEFORE_NAME = re.compile(rb"\x2a%b(?:\x08%b){0,32}\x10[\x01-\x7f]\x42[\x00-\x7f]" % (_VARINT, _VARINT))
_AFTER_NAME = re.compile(rb"[\x4a\x22]%b" % _VARINT)
_TYPE_AND_NAME = re.compile(rb"\x10[\x01-\x1c]\x42")
# Most nodes can be passed over unparsed: these are the op types that hold graphs or a tensor.
_WITH_GRAPHS = re.compile(rb"\x22(\x02If|\x04Loop|\x04Scan|\x0bSequenceMap)")
_WITH_TENSORS = re.compile(_WITH_GRAPHS.pattern + rb"|\x22\x08Constant")
_SMALL_NODE_BYTES = 4096


def read(file: File, request: Request) -> Checkpoint:
    with ExitStack() as opened:
        open_beside = cache(partial(open_named, request.location.parent, file.name, opened))
        model = _Model(file, open_beside, request.from_nodes, with_constants=False)
        if not model.has_floats:  # Some exporters keep the weights in Constant nodes.
            model = _Model(file, open_beside, request.from_nodes, with_constants=True)
        return Checkpoint(model.tensors, "onnx", model.metadata, model.extras, closers=(opened.pop_all().close,))


class _Model(Cursor):
    def __init__(self, file: File, open_beside: Callable[[str], File], from_nodes: bool, with_constants: bool) -> None:
        super().__init__(file)
        self._open_beside, self._from_nodes, self._with_constants = open_beside, from_nodes, with_constants
        self._known: dict[bytes, tuple[Stored, int]] = {}
        self.tensors: dict[str, Tensor] = {}
        self.metadata: dict[str, str] = {}
        self.extras = Extras()
        self.has_floats = False
        self._read_model()

    def _read_model(self) -> None:
        seen: dict[int, int] = {}
        for found in protobuf.fields(self, self.file.size):
            self.admit(1)
            seen[found.number] = found.value
            if found.number == _GRAPH:
                self._read_graph(protobuf.end_of(self, found), "", depth=0)
            elif found.number == _PROPERTY:
                self.metadata |= parse_pair(self, found)
            elif found.number in _MODEL_TEXTS and found.value:
                self.metadata[_MODEL_TEXTS[found.number]] = protobuf.text(self, found)
        # A protobuf cut between two fields is still well formed.
        if _GRAPH not in seen or (seen[_IR_VERSION] >= 3 and _OPSET not in seen):
            raise FormatError(f"{self.file.name} is truncated: the model lacks its graph or its opset. Copy it again.")

    def _read_graph(self, end: int, prefix: str, depth: int) -> None:
        check_limit(depth, MAX_DEPTH, "levels of nesting", self.file.name)
        while self.position < end:
            if depth or not self._read_usual_initializer(end):
                self._read_graph_field(end, prefix, depth)

    def _read_graph_field(self, end: int, prefix: str, depth: int) -> None:
        self.admit(1)
        found = protobuf.next_field(self, end)
        wanted = _WITH_TENSORS if self._with_constants else _WITH_GRAPHS
        if found.number == _INITIALIZER:
            entry = parse_initializer(self, found)
            self._add(prefix + entry.name, entry, in_node=depth > 0)
        elif found.number == _NODE and (found.value > _SMALL_NODE_BYTES or wanted.search(self.peek(found.value))):
            self._read_node(found, prefix, depth)
        elif found.number == _SPARSE_INITIALIZER:
            raise FormatError(f"{self.file.name} holds sparse tensors, which we do not read. Export it dense.")
        self.seek(found.end or self.position)

    def _read_usual_initializer(self, end: int) -> bool:
        """Read the next field if it is an initializer that ends with its bytes, and say whether it was.

        Models repeat a few shapes many times, so one that is described like an earlier one is not parsed.
        """
        start = self.position
        before = self.match(_BEFORE_NAME)
        name = self.text(before[0][-1]) if before else ""
        after = before and self.match(_AFTER_NAME)
        if not before or not after or name in self.tensors:
            self.seek(start)
            return False
        description, offset = before[0] + after[0], self.position
        twin, size = self._known.get(description, (None, 0))
        if twin is not None and offset + size <= end:
            self.tensors[name] = Stored(self.file, self.skip(size), twin.shape, twin.type)
            self.count_tensor(_TYPE_AND_NAME)
            return True
        self.seek(start)
        self._read_graph_field(end, "", 0)
        tensor = self.tensors.get(name)
        size = self.position - offset
        if type(tensor) is Stored and (tensor.file, tensor.offset, tensor.nbytes) == (self.file, offset, size):
            self._known[description] = tensor, size
        return True

    def _read_node(self, node: Field, prefix: str, depth: int) -> None:
        """A constant has the name of its output. Subgraphs may reuse names, so theirs start `output.attribute.`."""
        texts: dict[int, str] = {}
        for found in protobuf.children(self, node):
            self.admit(1)
            if found.number in (_OUTPUT, _OP_TYPE):
                texts.setdefault(found.number, protobuf.text(self, found))
            elif found.number == _ATTRIBUTE:
                self._read_attribute(found, prefix + texts.get(_OUTPUT, ""), texts.get(_OP_TYPE), depth)

    def _read_attribute(self, attribute: Field, output: str, op_type: str | None, depth: int) -> None:
        name = ""
        for found in protobuf.children(self, attribute):
            self.admit(1)
            if found.number == _ATTRIBUTE_NAME:
                name = protobuf.text(self, found)
            elif found.number == _SUBGRAPH:
                self._read_graph(protobuf.end_of(self, found), f"{output}.{name}.", depth + 1)
            elif found.number == _VALUE and self._with_constants and op_type == "Constant":
                entry = parse_initializer(self, found)
                if "float" in entry.type_name:
                    self._add(output, entry, in_node=True)

    def _add(self, name: str, entry: Initializer, in_node: bool) -> None:
        self.count_tensor(_TYPE_AND_NAME)
        self.has_floats |= "float" in entry.type_name
        if name in self.tensors:
            raise FormatError(f"{self.file.name} is damaged: two initializers have the name {name!r}.")
        if entry.type_name == "string":
            self.extras[name] = Opaque("array of strings")
        elif in_node and not self._from_nodes:
            self.extras[name] = Opaque("tensor inside a node: read it with from_nodes=True (--from-nodes)")
        else:
            self.tensors[name] = tensor_of(entry, self.file, self._open_beside)
