import contextlib
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import weightport as wp
from weightport.core.dtypes import DTYPES
from weightport.formats.zip.archive import Archive
from weightport.formats.zip.writing import NewMember, zip_layout
from weightport.storage.files import LocalFile, MemoryFile
from weightport.tensors.derived import zeros


def zipped(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


@pytest.fixture(scope="module")
def deflated(tmp_path_factory):
    rng = np.random.default_rng(0)
    data = rng.bytes(2_000_000) + bytes(3_000_000) + rng.integers(0, 4, 1_000_001, np.uint8).tobytes()
    return zipped(tmp_path_factory.mktemp("deflated") / "a.zip", {"data": data}, zipfile.ZIP_DEFLATED), data


@given(st.lists(st.tuples(st.integers(0, 6_000_001), st.integers(0, 700_000)), max_size=6))
def test_a_deflated_member_reads_in_any_order(deflated, reads):
    path, data = deflated
    archive = Archive(LocalFile(path))
    file, start = archive.locate(archive.member("data"))
    for offset, size in reads:
        expected = data[offset : offset + size]
        assert file.read(start + offset, len(expected)) == expected


def test_a_deflated_tensor_converts_in_bounded_memory(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", w=np.broadcast_to(np.uint8(1), 200_000_000))
    tracemalloc.start()
    try:
        assert wp.verify(tmp_path / "a.npz").ok
        assert wp.open(tmp_path / "a.npz")["w"][-1].numpy() == 1
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("writer", ["ours", "deflated"])
def test_no_flipped_bit_gives_other_tensors(tmp_path, writer):
    arrays = {"w": np.arange(3.0), "b": np.arange(2)}
    path = tmp_path / "a.npz"
    wp.save(arrays, path) if writer == "ours" else np.savez_compressed(path, **arrays)
    sound = path.read_bytes()
    for position in range(len(sound)):
        damaged = bytearray(sound)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        with contextlib.suppress(wp.WeightportError), wp.open(path) as checkpoint:
            np.testing.assert_equal(checkpoint.arrays(), arrays, f"byte {position}")


def patched(path, signature, offset, layout, value):
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, data.rindex(signature) + offset, value)
    return MemoryFile(data, "a.zip")


@pytest.mark.parametrize(
    ("offset", "layout", "value", "message"),
    [
        (42, "<I", 0, "overlaps"),
        (24, "<I", 2**31, "claims 2,147,483,648 bytes"),
        (8, "<H", 1, "encrypted"),
        (10, "<H", 14, "zip method 14"),
    ],
)
def test_a_directory_entry_that_cannot_be_followed(tmp_path, offset, layout, value, message):
    path = zipped(tmp_path / "a.zip", {"a": bytes(99), "b": bytes(99)}, zipfile.ZIP_DEFLATED)
    with pytest.raises(wp.WeightportError, match=message):
        Archive(patched(path, b"PK\1\2", offset, layout, value))


def test_a_member_is_never_inflated_past_its_stated_size(tmp_path):
    path = zipped(tmp_path / "a.zip", {"a": bytes(1_000_000)}, zipfile.ZIP_DEFLATED)
    archive = Archive(patched(path, b"PK\1\2", 24, "<I", 10), verify=False)
    assert archive.read(archive.member("a")) == bytes(10)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_two_members_with_one_name(tmp_path):
    with zipfile.ZipFile(zipped(tmp_path / "a.zip", {"a": b"1"}), "a") as archive:
        archive.writestr("a", b"2")
    with pytest.raises(wp.WeightportError, match="two members named 'a'"):
        Archive(LocalFile(tmp_path / "a.zip"))


def test_offsets_and_sizes_past_four_gigabytes(tmp_path):
    size = 5 << 30
    layout = zip_layout([NewMember("huge", tensor=zeros((size,), DTYPES["uint8"])), NewMember("after", b"end")], {})
    with open(tmp_path / "sparse.zip", "wb") as file:  # The tensor is left as a hole.
        for offset, data in layout.frame([[0] * (size >> 20)]):
            file.seek(offset)
            file.write(data)
    with zipfile.ZipFile(tmp_path / "sparse.zip") as theirs:
        assert (theirs.getinfo("huge").file_size, theirs.read("after")) == (size, b"end")
    ours = Archive(LocalFile(tmp_path / "sparse.zip"))
    assert (ours.member("huge").size, ours.read(ours.member("after"))) == (size, b"end")
    (tmp_path / "sparse.zip").unlink()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(b"needle", b"noodle", "checksum mismatch in 'metadata'"), (b'"weightport":1', b'"weightport":2', "newer")],
)
@pytest.mark.parametrize("padding", [0, 100_000])
def test_metadata_is_guarded_and_versioned(tmp_path, old, new, message, padding):
    path = tmp_path / "a.npz"
    wp.save({"w": np.ones(1)}, path, metadata={"note": "needle" + " " * padding})
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(wp.WeightportError, match=message):
        wp.open(path)


def test_a_name_that_a_zip_file_would_cut_is_refused(tmp_path):
    with pytest.raises(wp.WeightportError, match="Rename that tensor"):
        wp.save({"a\0b": np.ones(1)}, tmp_path / "a.npz")


def test_metadata_that_another_tool_dropped_is_missed_loudly(tmp_path):
    wp.save({"w": np.ones(1)}, tmp_path / "a.npz", metadata={"note": "x" * 10_000})
    with zipfile.ZipFile(tmp_path / "a.npz") as old, zipfile.ZipFile(tmp_path / "b.npz", "w") as new:
        new.writestr("w.npy", old.read("w.npy"))
        new.comment = old.comment
    with pytest.raises(wp.WeightportError, match=r"metadata.*verify=False"):
        wp.open(tmp_path / "b.npz")
    assert list(wp.open(tmp_path / "b.npz", verify=False)) == ["w"]


@pytest.mark.parametrize("save", [lambda path, **arrays: wp.save(arrays, path), np.savez])
def test_archives_in_a_row_are_not_read_as_the_first(tmp_path, save):
    save(tmp_path / "a.npz", w=np.ones(2))
    (tmp_path / "b").write_bytes((tmp_path / "a.npz").read_bytes() * 2)
    with pytest.raises(wp.WeightportError, match="several files are joined"):
        wp.open(tmp_path / "b")
