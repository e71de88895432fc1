import argparse
import collections
import enum
import io
import pathlib
import pickle
import re
import subprocess
import sys
import tarfile
import warnings
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import weightport as wp
from weightport.core.errors import ChecksumError
from weightport.tensors.extras import Opaque


def rezip(source, target, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", compression) as new:
        for name in reversed(old.namelist()):
            if (data := change(name, old.read(name))) is not None:
                new.writestr(name, data)
    return target


def test_every_dtype_also_as_a_view(saved, assert_same, every_dtype):
    tensors = every_dtype | {f"{name}.view": tensor.T[1::2, 1:] for name, tensor in every_dtype.items()}
    assert_same(saved(tensors), tensors)


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_windows_on_a_shared_storage(saved, assert_same, protocol):
    b = torch.arange(24).reshape(4, 6)
    tensors = {
        "transposed": b.T,
        "offset": b[2:],
        "stepped": b[:, 1::2],
        "expanded": b[1].expand(3, 6),
        "channels_last": torch.randn(2, 3, 3, 3).to(memory_format=torch.channels_last),
        "overlapping": b.reshape(-1).unfold(0, 5, 2),
        "scalar": b[3, 4],
        "empty": b[4:],
        "parameter": nn.Parameter(torch.randn(2)),
    }
    assert_same(saved(tensors, pickle_protocol=protocol), tensors)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9)), max_size=4), st.integers(0, 9))
def test_any_strides(tmp_path_factory, axes, offset):
    tensor = torch.arange(200.0).as_strided([size for size, _ in axes], [stride for _, stride in axes], offset)
    path = tmp_path_factory.mktemp("strides") / "t.pt"
    torch.save(tensor, path)
    np.testing.assert_array_equal(wp.open(path)[""].numpy(), tensor.numpy(), strict=True)


def test_lazy_conjugation_and_negation_are_applied(saved, assert_same):
    z = torch.randn(3, 2, dtype=torch.complex64)
    tensors = {"conj": z.conj(), "neg": z.clone().conj().imag, "bfloat16": torch.randn(4).bfloat16()._neg_view()}
    assert_same(saved(tensors), tensors)


def test_float4_stays_packed_on_its_way_to_safetensors(tmp_path):
    from safetensors.torch import load_file

    codes = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    torch.save({"w": codes.view(torch.float4_e2m1fn_x2)}, tmp_path / "a.pt")
    assert wp.open(tmp_path / "a.pt")["w"].shape == (2, 6)
    wp.convert(tmp_path / "a.pt", tmp_path / "a.safetensors")
    assert torch.equal(load_file(tmp_path / "a.safetensors")["w"].view(torch.uint8), codes)


def test_a_file_from_a_big_endian_machine(tmp_path, assert_same):
    tensors = {"w": torch.randn(3, 4).T, "z": torch.randn(2, dtype=torch.complex64), "h": torch.randn(5).bfloat16()}
    torch.save(tensors, tmp_path / "little.pt")
    widths = {"little/data/0": "u4", "little/data/1": "u4", "little/data/2": "u2"}

    def swap(name, data):
        if name in widths:
            return np.frombuffer(data, widths[name]).byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else data

    path = rezip(tmp_path / "little.pt", tmp_path / "big.pt", swap)
    assert_same(wp.open(path), tensors)
    assert_same(wp.open(path), torch.load(path))


def test_a_file_that_was_zipped_again_with_compression(tmp_path, assert_same):
    tensors = {"w": torch.randn(700, 300).T, "b": torch.randn(3)}
    torch.save(tensors, tmp_path / "a.pt")
    assert_same(wp.open(rezip(tmp_path / "a.pt", tmp_path / "b.pt", compression=zipfile.ZIP_DEFLATED)), tensors)


class Mode(enum.Enum):
    TRAIN = "train"


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("weight",)


class Tagged(torch.Tensor):
    pass


class Attributes(dict):
    pass


Moments = collections.namedtuple("Moments", "mean")


@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
def test_bookkeeping_beside_the_weights_becomes_extras(saved, protocol):
    plain = {"step": 2**70, "name": "é", "betas": (0.9, 0.99), "seen": {1, 2}, "raw": b"\xff\0", "z": 1j, 3: None}
    state = {
        "model": {"w": torch.ones(2)},
        "args": argparse.Namespace(lr=0.1, layers=[1, 2], out=pathlib.Path("runs/a")),
        "best": np.float64(0.25),
        "history": np.arange(6, dtype=np.int32).reshape(2, 3).T,
        "labels": np.array(["cat", "dog"]),
        "plain": plain,
        "torch": [torch.Size([2, 3]), torch.device("cuda:1"), torch.float16],
        "by_mode": {Mode.TRAIN: collections.Counter("aab"), Holder: Attributes(a=1)},
        "nothing": Holder(),
    }
    checkpoint = saved(state, pickle_protocol=protocol)
    assert list(checkpoint) == ["model.w", "history"]
    np.testing.assert_array_equal(checkpoint["history"].numpy(), state["history"], strict=True)
    assert checkpoint.extras == {
        "args": {"lr": 0.1, "layers": [1, 2], "out": "runs/a"},
        "best": 0.25,
        "labels": ["cat", "dog"],
        "plain": plain,
        "torch": [(2, 3), "cuda:1", Opaque("torch.float16")],
        "by_mode": {"Mode(train)": {"a": 2, "b": 1}, f"{__name__}.Holder": {"a": 1}},
        "nothing": Opaque(f"{__name__}.Holder"),
    }


def test_tensors_inside_unknown_objects_still_load(saved, assert_same):
    w = torch.arange(3.0)
    slotted, tagged, both = Slotted(), w.as_subclass(Tagged), Attributes(entry=w)
    slotted.weight, tagged.note, both.attribute = w, "kept aside", w
    holder = Holder(w=w, queue=collections.deque([w]))
    holder.child = Holder(parent=holder, w=w)
    checkpoint = saved({"h": holder, "s": slotted, "t": tagged, "m": Moments(w), "b": both})
    names = ["h.w", "h.queue.0", "h.child.w", "s.weight", "t", "m.0", "b.entry", "b.attribute"]
    assert_same(checkpoint, dict.fromkeys(names, w))
    assert checkpoint.extras == {"h.child.parent": Opaque("reference to a parent")}


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return exec, (f"open({str(self.marker)!r}, 'w')",)


def test_nothing_that_a_file_names_is_called(saved, tmp_path):
    checkpoint = saved({"w": torch.ones(1), "payload": Payload(tmp_path / "ran")})
    assert (list(checkpoint), checkpoint.extras) == (["w"], {"payload": Opaque("builtins.exec")})
    assert not (tmp_path / "ran").exists()


def test_reading_imports_neither_torch_nor_what_the_file_names(tmp_path):
    torch.save({"w": torch.ones(1).bfloat16(), "args": argparse.Namespace(a=1)}, tmp_path / "a.pt")
    code = (
        "import sys, weightport as wp; wp.convert(sys.argv[1], sys.argv[1] + '.npz');"
        "assert not {'torch', 'argparse', 'ml_dtypes'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.pt"], check=True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(3, 4, bias=False), nn.ReLU(), nn.BatchNorm1d(4))
        self.head, self.tied = nn.Linear(4, 3), nn.Linear(4, 3)
        self.tied.weight = self.head.weight
        self.scale = nn.Parameter(torch.randn(3))
        self.table = torch.randn(3)

    def forward(self, x):
        hidden = self.blocks(x)
        return (self.head(hidden) + self.tied(hidden)) * self.scale + self.table


def test_a_whole_module_has_its_state_dict_names(saved, assert_same):
    net = Net()
    net.rnn = nn.LSTM(2, 3)
    net.register_buffer("cache", torch.ones(2), persistent=False)
    checkpoint = saved(net)
    assert_same(checkpoint, net.state_dict())
    assert (list(checkpoint.tree()), checkpoint.extras) == (list(net.state_dict()), {})
    assert_same(saved({"ema": net}).subtree("ema"), net.state_dict())


@pytest.mark.parametrize("wrap", [torch.fx.symbolic_trace, lambda module: torch.compile(module, backend="eager")])
def test_a_traced_or_compiled_module_has_its_state_dict_names(saved, assert_same, wrap):
    wrapped = wrap(nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3)))
    assert_same(saved(wrapped), wrapped.state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_has_its_state_dict_names(tmp_path, assert_same):
    net = Net().eval()
    for module in (torch.jit.script(net), torch.jit.trace(net, torch.ones(2, 3))):
        module.save(tmp_path / "script.pt")
        assert_same(wp.open(tmp_path / "script.pt"), net.state_dict())
    torch.jit.script(net).save(tmp_path / "script.pt")
    old = rezip(tmp_path / "script.pt", tmp_path / "old.pt", lambda _, data: re.sub(rb"  __buffers__.*\n", b"", data))
    assert_same(wp.open(old), {**net.state_dict(), "table": net.table})
    linear = nn.Linear(3, 4).eval()
    torch.jit.freeze(torch.jit.script(linear)).save(tmp_path / "frozen.pt")
    assert_same(wp.open(tmp_path / "frozen.pt"), {"0": linear.weight, "1": linear.bias})


def test_a_bare_storage_is_a_vector(saved, assert_same):
    w = torch.arange(4, dtype=torch.uint8)
    assert_same(saved({"s": w.untyped_storage()}), {"s": w})


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.eye(2).to_sparse_csr(), "sparse"),
        (lambda: torch.quantize_per_tensor(torch.eye(2), 0.1, 0, torch.qint8), "quantized"),
        (lambda: torch.zeros(2, dtype=torch.complex32), "complex32"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_read_is_refused_by_name(saved, make, cause):
    with pytest.raises(wp.WeightportError, match=rf"saved\.pt: .*tensor.* is .*{cause}"):
        saved({"odd": make()})


def test_a_quantized_module_is_refused_rather_than_read_without_its_weights(saved):
    with warnings.catch_warnings(action="ignore"), pytest.raises(wp.WeightportError, match="quantized"):
        saved(torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2))))


def test_the_tar_form_is_refused_by_name(tmp_path):
    with tarfile.open(tmp_path / "old.pth", "w") as tar:
        for name in ("sys_info", "pickle", "tensors", "storages"):
            tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(wp.WeightportError, match="torch's tar format"):
        wp.open(tmp_path / "old.pth")


@pytest.mark.parametrize("fraction", [0.01, 0.05, 0.5, 0.999])
def test_a_download_cut_short_is_refused_on_opening(saved, tmp_path, fraction):
    saved({"w": torch.ones(1000)}).close()
    data = (tmp_path / "saved.pt").read_bytes()
    (tmp_path / "cut.pt").write_bytes(data[: int(len(data) * fraction)])
    with pytest.raises(wp.WeightportError, match=r"cut\.pt is truncated"):
        wp.open(tmp_path / "cut.pt")


def test_a_git_lfs_pointer_is_called_one(tmp_path):
    (tmp_path / "model.bin").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1234\n")
    with pytest.raises(wp.WeightportError, match=r"model\.bin is a Git LFS pointer"):
        wp.open(tmp_path / "model.bin")


def test_damage_anywhere_in_a_storage_fails_a_read_of_any_part(tmp_path):
    w = torch.zeros(1_000_000)
    w[-1] = 1234.5
    torch.save({"w": w}, tmp_path / "a.pt")
    data = (tmp_path / "a.pt").read_bytes()
    (tmp_path / "a.pt").write_bytes(data.replace(np.float32(1234.5).tobytes(), np.float32(7).tobytes()))
    with pytest.raises(ChecksumError, match="'w'"):
        wp.open(tmp_path / "a.pt")["w"][:2].numpy()
    assert wp.open(tmp_path / "a.pt", verify=False)["w"].numpy()[-1] == 7


def test_a_file_saved_without_crcs_is_not_taken_for_damaged(tmp_path, assert_same):
    tensors = {"w": torch.randn(5)}
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(tensors, tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(wp.open(tmp_path / "a.pt"), tensors)


@pytest.mark.parametrize(
    ("change", "message"), [(lambda data: data[:-4], "'w' needs bytes 0 to 20"), (lambda data: None, "is missing")]
)
def test_a_tensor_never_reads_past_its_storage(tmp_path, change, message):
    torch.save({"w": torch.ones(5)}, tmp_path / "a.pt")
    path = rezip(tmp_path / "a.pt", tmp_path / "b.pt", lambda name, data: change(data) if "data/" in name else data)
    with pytest.raises(wp.WeightportError, match=message):
        wp.open(path)


def test_four_bytes_cannot_claim_to_fill_a_disk(saved):
    with pytest.raises(wp.WeightportError, match="repeated bytes in 'w'"):
        saved({"w": torch.ones(1).expand(2**20, 2**20)})


def test_a_bare_pickle_of_tensors(tmp_path, assert_same, every_dtype):
    tensors = {"w": torch.randn(3, 4).T[1:], "h": every_dtype["bfloat16"]}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(tensors))
    assert_same(wp.open(tmp_path / "a.pkl"), tensors)


def test_an_old_view_of_a_storage(tmp_path, assert_same):
    class Window:
        def __reduce__(self):
            return torch._utils._rebuild_tensor, (..., 1, (2,), (1,))

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", torch.FloatStorage, "0", "cpu", 6, ("view", 2, 4)) if value is ... else None

    with open(tmp_path / "old.pth", "wb") as file:
        for value in (0x1950A86A20F9469CFC6C, 1001, {}, {"w": Window()}, ["0"]):
            Pickler(file, 2).dump(value)
        file.write((6).to_bytes(8, "little") + np.arange(6, dtype="<f4").tobytes())
    assert_same(wp.open(tmp_path / "old.pth"), {"w": torch.tensor([3.0, 4.0])})
