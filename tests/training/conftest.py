import pytest

from .ranks import Ranks


def pytest_addoption(parser):
    parser.addoption(
        "--training-backend",
        default="allfold",
        help="run tests/training on another backend, to tell a fault of torch from one of ours",
    )


@pytest.fixture
def backend(request):
    return request.config.getoption("--training-backend")


@pytest.fixture
def ranks(backend):
    return Ranks(backend)
