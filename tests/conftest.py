from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

import s3match

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def assets():
    return Path(__file__).parents[1] / "assets"


@pytest.fixture(scope="session")
def photos(assets):
    """Read-only RGB arrays: a and b (a stereo pair), coffee and astronaut."""
    return {path.stem: np.asarray(Image.open(path)) for path in assets.glob("*.jpg")}


@pytest.fixture(scope="session")
def matcher():
    return s3match.Matcher(device="cpu")
