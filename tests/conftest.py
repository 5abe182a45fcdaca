import pytest
from checking import check as check_against_eager


@pytest.fixture
def check():
    return check_against_eager
