import pytest

from tests.support.members import Members


@pytest.fixture
async def members(postgres, tmp_path):
    async with Members() as made:
        yield await made.open(postgres.new_database(), tmp_path)
