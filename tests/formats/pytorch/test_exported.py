import io
import zipfile

import pytest
import torch

import weightport as wp


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.register_buffer("view", torch.arange(24, dtype=torch.bfloat16).reshape(4, 6).T)
        self.register_buffer("empty", torch.zeros(0, 2))

    def forward(self, x):
        return self.second(self.first(x)) + self.view.sum()


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Tied(), (torch.ones(3),))


def test_an_exported_program_reads_as_its_state_dict(program, tmp_path, assert_same):
    torch.export.save(program, tmp_path / "a.pt2")
    with wp.open(tmp_path) as checkpoint:
        assert_same(checkpoint, program.state_dict)
        assert checkpoint.format == "torch-export"


def test_several_programs_lead_their_names(program, tmp_path):
    from torch.export.pt2_archive._package import package_pt2

    package_pt2(str(tmp_path / "a.pt2"), exported_programs={"encoder": program, "decoder": program})
    assert wp.diff(tmp_path / "a.pt2", {key: dict(program.state_dict) for key in ("encoder", "decoder")}).ok


@pytest.mark.parametrize("member", ["a/data/weights/model.pt", "serialized_state_dict.pt"])
def test_older_archives_hold_a_file_from_torch_save(program, tmp_path, assert_same, member):
    torch.save(program.state_dict, saved := io.BytesIO())
    with zipfile.ZipFile(tmp_path / "a.pt2", "w") as archive:
        archive.writestr(member, saved.getvalue())
    assert_same(wp.open(tmp_path / "a.pt2"), program.state_dict)


def test_a_weight_without_its_bytes_is_an_error_not_zeros(program, tmp_path):
    torch.export.save(program, tmp_path / "a.pt2")
    with zipfile.ZipFile(tmp_path / "a.pt2") as old, zipfile.ZipFile(tmp_path / "b.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, b"" if "/weight_" in name else old.read(name))
    with pytest.raises(wp.WeightportError, match="of a storage that has 0"):
        wp.open(tmp_path / "b.pt2")
