"""Asking several balancers the same thing."""

import asyncio

from tests.harness.waiting import until


def name_of(balancer):
    return balancer.config["cluster"]["node"]


async def members(balancer, field="state"):
    return {each["name"]: each[field] for each in (await balancer.status())["members"]}


async def until_called(state, subjects, by, every=0.1):
    """Wait until each balancer in `by` says that all `subjects` are in this state."""

    async def said():
        views = await asyncio.gather(*map(members, by))
        return all(view.get(name_of(each)) == state for view in views for each in subjects)

    await until(said, every=every)


async def until_everywhere(balancers, backend, **fields):
    return [await balancer.until_backend(backend, **fields) for balancer in balancers]
