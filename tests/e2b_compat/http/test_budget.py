import asyncio

from hypothesis import given
from hypothesis import strategies as st

from e2b_compat.http.budget import Budget, Claim

MIB = 2**20


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(3, 16), st.integers(0, 6))))
def test_every_claim_is_served_within_the_limits_whichever_are_cancelled(requests):
    budget, claims = Budget(each=20 * MIB, in_all=30 * MIB), []

    async def hold(holder, mib):
        with Claim(budget, holder) as claim:
            claims.append(claim)
            await claim.take(mib * MIB)
            assert sum(each.size for each in claims if each.holder == holder) <= 20 * MIB
            assert mib * MIB == claim.size <= budget.total <= 30 * MIB
            await asyncio.sleep(0)

    async def request(holder, mib, turns_until_cancelled):
        task = asyncio.create_task(hold(holder, mib))
        for _ in range(turns_until_cancelled):
            await asyncio.sleep(0)
        if not (turns_until_cancelled and task.cancel()):
            await task

    async def run():
        await asyncio.gather(*(request(*each) for each in requests))

    asyncio.run(run())
    assert budget.total == 0
