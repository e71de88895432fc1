import itertools
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

import weightport as wp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class GridPlanner(dcp.DefaultSavePlanner):
    """Saves the matrix "w" in the given boxes, as ranks with those shards would."""

    def __init__(self, boxes):
        super().__init__(flatten_state_dict=False)
        self.boxes = {torch.Size((rows.start, columns.start)): (rows, columns) for rows, columns in boxes}

    def create_local_plan(self):
        w = self.state_dict["w"]
        chunks = [ChunkStorageMetadata(corner, w[box].shape) for corner, box in self.boxes.items()]
        data = [TensorWriteData(chunk, TensorProperties(w.dtype), w.shape) for chunk in chunks]
        return SavePlan(
            [WriteItem(MetadataIndex("w", d.chunk.offsets), WriteItemType.SHARD, tensor_data=d) for d in data]
        )

    def resolve_data(self, item):
        return self.state_dict["w"][self.boxes[item.index.offset]].clone()


@pytest.fixture
def sharded(tmp_path):
    w = torch.randn(5, 7)
    boxes = itertools.product([slice(3, 5), slice(0, 3)], [slice(0, 2), slice(6, 7), slice(2, 6)])
    writer = dcp.FileSystemWriter(tmp_path, single_file_per_rank=False)
    dcp.save({"w": w}, storage_writer=writer, planner=GridPlanner(boxes))
    return w


def test_a_trainer_state_keeps_its_tree(tmp_path, assert_same):
    w, h, none = torch.randn(3, 4).T, torch.randn(2).bfloat16(), torch.ones(0, 2)
    state = {"model": {"fc.weight": w, "none": none}, "moments": [h, torch.tensor(3)], "step": 7, "betas": (0.9, 0.99)}
    dcp.save(state, checkpoint_id=tmp_path)
    with wp.open(tmp_path) as checkpoint:
        expected = {"model.fc.weight": w, "model.none": none, "moments.0": h, "moments.1": torch.tensor(3)}
        assert_same(checkpoint, expected)
        assert (checkpoint.format, checkpoint.extras) == ("torch-dcp", {"step": 7, "betas": (0.9, 0.99)})
        tree = checkpoint.tree()
        assert (list(tree["model"]), type(tree["moments"])) == (["fc.weight", "none"], list)


def test_chunks_are_placed_at_their_offsets(tmp_path, sharded):
    tensor = wp.open(tmp_path)["w"]
    np.testing.assert_array_equal(tensor.numpy(), sharded.numpy())
    np.testing.assert_array_equal(tensor.T[1::2, 2:].numpy(), sharded.numpy().T[1::2, 2:])


def test_ranks_with_an_index_each(tmp_path, sharded):
    index = pickle.loads((tmp_path / ".metadata").read_bytes())
    (tmp_path / ".metadata").unlink()
    chunks = index.state_dict_metadata["w"].chunks
    for rank in range(2):
        index.state_dict_metadata["w"].chunks = [chunks[0], *chunks[rank::2]]
        (tmp_path / f"__{rank}.metadata").write_bytes(pickle.dumps(index))
    np.testing.assert_array_equal(wp.open(tmp_path)["w"].numpy(), sharded.numpy())
    (tmp_path / "__1.metadata").unlink()
    with pytest.raises(wp.WeightportError, match="pieces of tensor 'w' do not make up"):
        wp.open(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [("__0_2.distcp", "needs the file '__0_2.distcp'"), (".metadata", "hidden files")]
)
def test_a_missing_file_is_named(tmp_path, sharded, name, message):
    (tmp_path / name).unlink()
    with pytest.raises(wp.WeightportError, match=message):
        wp.open(tmp_path)


def test_a_damaged_chunk_fails_its_checksum(tmp_path, sharded):
    for path in tmp_path.glob("*.distcp"):
        path.write_bytes(path.read_bytes().replace(sharded[4, 6].numpy().tobytes(), bytes(4)))
    with pytest.raises(wp.WeightportError, match="checksum mismatch"):
        wp.open(tmp_path)["w"].numpy()


def test_a_path_in_the_index_cannot_leave_the_folder(tmp_path, sharded):
    index = pickle.loads((tmp_path / ".metadata").read_bytes())
    next(iter(index.storage_data.values())).relative_path = "../outside"
    (tmp_path / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(wp.WeightportError, match="leads out of the folder"):
        wp.open(tmp_path)


def test_the_safetensors_serialization_is_read(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
    state = {"a": {"w": torch.arange(6.0).reshape(2, 3)}, "count": torch.tensor(7), "step": 3}
    dcp.save(state, storage_writer=writer)
    assert wp.diff(tmp_path, state).ok
    assert wp.open(tmp_path).extras["step"] == 3
