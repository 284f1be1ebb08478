import functools

import pytest

from tests.stores import tiers


@pytest.fixture
def build(engine):
    return functools.partial(tiers.build, engine=engine)


@pytest.fixture
def run_script(engine):
    return functools.partial(tiers.run_script, engine=engine)
