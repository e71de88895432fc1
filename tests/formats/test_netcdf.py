import numpy as np
import pytest

import weightport as wp
from tests.formats.arrays import assert_same, distinct

netCDF4 = pytest.importorskip("netCDF4", reason="netCDF4, the oracle, is not installed")

FORMATS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA", "NETCDF4_CLASSIC", "NETCDF4"]
SIZES = {"time": 4, "level": 3, "lat": 5}
FIXED = {"level": ("f4", "level"), "lat": ("f8", "level lat"), "mean": ("i4", ""), "odd": ("i1", "lat")}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "recorded", [{}, {"a": ("i2", "time level")}, {"a": ("i2", "time level"), "b": ("f4", "time level lat")}], ids=len
)
def test_stored_values_and_attributes(tmp_path, format, recorded):
    expected = {}
    with netCDF4.Dataset(tmp_path / "a", "w", format=format) as file:
        file.title = "statistics"
        for name, size in SIZES.items():
            file.createDimension(name, None if name == "time" else size)
        for name, (dtype, axes) in {**FIXED, **recorded}.items():
            expected[name] = distinct(*map(SIZES.get, axes.split()), dtype=dtype)
            file.createVariable(name, dtype, axes.split())[...] = expected[name]
        file["odd"].scale_factor = 0.5
        file.createVariable("label", "S1", ["lat"])[:] = np.array(list("abcde"), "S1")
    with wp.open(tmp_path / "a") as checkpoint:
        assert_same(checkpoint.arrays(), expected)
        assert (checkpoint.format, list(checkpoint.extras)) == ("netcdf", ["label"])
        assert checkpoint.metadata == {"title": "statistics", "odd:scale_factor": "0.5"}
