"""A bare pickle of NumPy, JAX or torch arrays, as Haiku and Detectron users save them."""

from weightport.core.dtypes import DType
from weightport.core.errors import FormatError
from weightport.formats.pickles.graph import Node
from weightport.formats.pickles.machine import unpickle
from weightport.formats.pytorch.legacy import read_pickles
from weightport.formats.pytorch.objects import TorchUnfolder
from weightport.formats.pytorch.storages import Storage, parse_reference
from weightport.formats.request import Request
from weightport.storage.files import File, Window
from weightport.tensors.checkpoint import Checkpoint


def read(file: File, request: Request) -> Checkpoint:
    checkpoint = read_pickle(file)
    if not checkpoint:
        raise FormatError(f"{file.name} is a pickle that holds no tensors. Nothing in it was run.")
    return checkpoint


def read_pickle(file: File) -> Checkpoint:
    pickled = unpickle(file)
    if pickled.end < file.size:
        raise FormatError(f"{file.name} is damaged, or is no checkpoint: more follows its first pickle.")
    return _PlainUnfolder(pickled, _no_storages).checkpoint(format="pickle")


def _no_storages(key: str, name: str) -> Storage:
    raise LookupError("a bare pickle has no storages beside it")


class _PlainUnfolder(TorchUnfolder):
    """Outside `torch.save`, a storage pickles itself as the bytes of a whole legacy file."""

    def storage(self, node: Node, name: str) -> tuple[Storage, DType]:
        data = self.place_of(node.args[0], name)
        content, storages = read_pickles(Window(data.file, data.offset, data.size, self.where))
        reference = parse_reference(content.root, self.where)
        return storages[reference.key], reference.type
