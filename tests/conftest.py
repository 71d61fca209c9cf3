import os

import pytest
from hypothesis import settings

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9"

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def colour_spec(tmp_path):
    from tests.support.synthetic_data import write_colour_model

    return write_colour_model(tmp_path)


@pytest.fixture
def colour_pool(tmp_path):
    """Return a directory of 90 images, with one subdirectory per class."""
    from tests.support.synthetic_data import write_colour_images

    write_colour_images(tmp_path / "pool", 90)
    return tmp_path / "pool"
