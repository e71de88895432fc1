import shutil

import numpy as np
import pytest

import weightport as wp
from weightport.training import load_stats, preset, stats_digest

xarray = pytest.importorskip("xarray")

SCHEMA = preset("gencast")["statistics"]
LEVELS = SCHEMA["coordinates"]["level"]


@pytest.fixture(params=["real", "made up"])
def folder(request, tmp_path):
    for name, rules in SCHEMA["files"].items():
        if request.param == "real":
            shutil.copyfile(request.getfixturevalue("corpus") / "netcdf" / f"gencast_{name}", tmp_path / name)
        else:
            shapes = {variable: (dims, np.ones([13] * len(dims))) for variable, dims in rules["variables"].items()}
            xarray.Dataset(shapes, {"level": LEVELS}).to_netcdf(tmp_path / name, engine="scipy")
    return tmp_path


def rewrite(path, change):
    dataset = change(xarray.load_dataset(path, engine="scipy" if path.read_bytes()[:3] == b"CDF" else "h5netcdf"))
    path.unlink()
    dataset.to_netcdf(path, engine="h5netcdf")


def at_500(value):
    return lambda data: data.assign(temperature=data.temperature.where(data.level != 500, value))


def test_the_real_statistics_pass_and_are_what_h5py_reads(corpus):
    h5py = pytest.importorskip("h5py")
    schema = SCHEMA | {"files": {f"gencast_{name}": rules for name, rules in SCHEMA["files"].items()}}
    stats = load_stats(corpus / "netcdf", schema)
    assert [len(dataset) for dataset in stats.values()] == [18, 18, 16, 18]
    with h5py.File(corpus / "netcdf" / "gencast_mean_by_level.nc") as file:
        np.testing.assert_array_equal(stats["gencast_mean_by_level"].temperature, file["temperature"][:])


def test_the_gencast_schema_requires_what_the_model_uses():
    assert [len(rules["variables"]) for rules in SCHEMA["files"].values()] == [14, 14, 11, 1]


BREAKS = [
    ("mean", lambda data: data.drop_vars(["temperature", "land_sea_mask"]), "it lacks land_sea_mask, temperature"),
    ("min", lambda data: data.drop_vars("sea_surface_temperature"), "it lacks sea_surface_temperature"),
    ("mean", at_500(np.nan), "temperature must be finite, but is nan at level=500"),
    ("stddev", at_500(np.inf), "temperature must be finite, but is inf at level=500"),
    ("min", lambda data: data.assign(spare=np.nan), "spare must be finite"),
    ("stddev", at_500(0), "temperature must be strictly positive, but is 0.0 at level=500"),
    ("diffs_stddev", at_500(-1), "temperature must be strictly positive"),
    ("mean", lambda data: data.isel(level=slice(None, None, -1)), r"level \(of .*\) is \[1000, 925"),
    ("mean", lambda data: data.isel(level=slice(12)), r"level .* 925\], not"),
    ("mean", lambda data: data.drop_vars("level"), "level .* has no coordinate values"),
    ("mean", lambda data: data.assign(temperature=1.0), r"temperature has the dimensions \[\], not \['level'\]"),
    ("mean", lambda data: data.assign(land_sea_mask="none"), "land_sea_mask holds .*, not numbers"),
]


@pytest.mark.parametrize(("file", "change", "message"), BREAKS)
def test_each_broken_rule_fails(folder, file, change, message):
    rewrite(folder / f"{file}_by_level.nc", change)
    with pytest.raises(wp.ConfigError, match=rf"\n  {file}_by_level.nc: {message}") as error:
        load_stats(folder, "gencast")
    assert len(str(error.value).splitlines()) == 3


def test_every_violation_is_reported_at_once(folder):
    (folder / "min_by_level.nc").unlink()
    (folder / "mean_by_level.nc").write_bytes((folder / "mean_by_level.nc").read_bytes()[:200])
    rewrite(folder / "stddev_by_level.nc", lambda data: at_500(0)(data).drop_vars("geopotential"))
    with pytest.raises(FileNotFoundError) as error:
        load_stats(folder, "gencast")
    assert isinstance(error.value, wp.ConfigError)
    for part in ("cannot be read as NetCDF", "lacks geopotential", "strictly positive", "does not exist"):
        assert part in str(error.value)


def test_the_digest_follows_the_values_and_not_the_bytes(folder):
    digest = stats_digest(load_stats(folder, "gencast"))
    rewrite(folder / "mean_by_level.nc", lambda data: data.assign_attrs(note="copied"))
    assert stats_digest(load_stats(folder, "gencast")) == digest
    rewrite(folder / "mean_by_level.nc", at_500(3))
    assert stats_digest(load_stats(folder, "gencast")) != digest


def test_a_schema_may_be_a_file_and_a_misspelt_one_is_refused(tmp_path):
    xarray.Dataset({"t": ("s", [1.0, -2.0])}, {"s": np.float32([0.1, 0.2])}).to_netcdf(
        tmp_path / "a.nc", engine="scipy"
    )
    schema = {"files": {"a.nc": {"variables": ["t"]}}, "coordinates": {"s": [0.1, 0.2]}}
    wp.save_config(schema, tmp_path / "schema.yaml")
    assert load_stats(tmp_path, tmp_path / "schema.yaml")["a"].t.values.tolist() == [1, -2]
    with pytest.raises(wp.ConfigError, match="postive"):
        load_stats(tmp_path, {"files": {"a.nc": {"postive": True}}})
    with pytest.raises(wp.NotFoundError, match="The presets are: gencast"):
        load_stats(tmp_path, "gencats")
