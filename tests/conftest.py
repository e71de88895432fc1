import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("KERAS_BACKEND", "jax")
# A shell's background job ignores Ctrl-C, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


LINUX_ONLY = ("preadv", "pwrite", "posix_fadvise", "sched_getaffinity")


class PortableOs:
    """`os` without the calls that macOS or Windows lacks."""

    def __getattr__(self, name):
        if name in LINUX_ONLY:
            raise AttributeError(name)
        return getattr(os, name)


def pytest_addoption(parser):
    parser.addoption("--portable", action="store_true", help="hide from weightport the calls that only Linux has")


@pytest.fixture
def portable(monkeypatch):
    from weightport.core import threads
    from weightport.storage import system

    monkeypatch.setattr(threads, "os", PortableOs())
    monkeypatch.setattr(system, "os", PortableOs())


@pytest.fixture(autouse=True)
def portable_on_request(request):
    if request.config.getoption("portable"):
        request.getfixturevalue("portable")


@pytest.fixture(scope="session")
def corpus():
    """Real checkpoints written by other people, kept outside the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "corpus"
    if not folder.is_dir():
        pytest.skip("the corpus of third-party checkpoints (../shared/corpus) is absent")
    return folder


@pytest.fixture
def command():
    """Runs the weightport command in this process."""
    from click.testing import CliRunner

    from weightport.cli.main import cli

    return lambda *words: CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)


@pytest.fixture(scope="session")
def s3():
    from tests.servers import s3_server

    with s3_server() as storage_options:
        yield storage_options
