import pytest

import weightport as wp
from weightport.core.optional import require


def test_a_missing_extra_gives_a_command_that_needs_no_checkout():
    with pytest.raises(wp.WeightportError, match=r"""\[orbax\] with: pip install "google-crc32c>=[\d.]+" "zstandard"""):
        require("no_such_package", extra="orbax", purpose="Reading this")
