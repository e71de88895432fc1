import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("KERAS_BACKEND", "jax")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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
