import re

import pytest

from tests.support.lane import LIMIT_S


@pytest.mark.timeout(LIMIT_S + 200)
def test_the_contract_holds_on_firecracker(firecracker_lane):
    passed, output = firecracker_lane.result()
    print(output)
    assert passed
    assert re.search(r"=+ \d+ passed(, \d+ warnings?)? in ", output)
