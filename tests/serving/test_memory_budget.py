"""Tests of the memory budget that uploads share."""

import asyncio

import pytest

from gazeserve.errors import ServiceUnavailable
from gazeserve.serving.memory_budget import MemoryBudget


def test_memory_budget_rejects_growth_until_other_reservation_is_released():
    budget = MemoryBudget(100)
    with budget.open_reservation() as first:
        with budget.open_reservation() as second:
            first.resize(10)
            first.resize(40)
            second.resize(60)
            with pytest.raises(ServiceUnavailable, match="100 bytes"):
                first.resize(41)
        first.resize(150)  # the only reservation may exceed the budget
    with budget.open_reservation() as first, budget.open_reservation() as second:
        first.resize(50)
        second.resize(50)


def test_memory_budget_limits_reservation_count():
    budget = MemoryBudget(100, max_reservations=1)
    with budget.open_reservation() as first, budget.open_reservation() as second:
        first.resize(0)
        with pytest.raises(ServiceUnavailable, match="limit of 1 concurrent"):
            second.resize(0)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("uploads", "expected_rejected_indices"),
    [
        pytest.param([("a", 30), ("a", 31), ("b", 39), ("c", 10)], [1], id="largest_upload_of_heaviest_client"),
        pytest.param([("a", 20), ("a", 21), ("a", 22), ("a", 23), ("b", 50)], [2, 3], id="several_small_uploads"),
        pytest.param([("a", 40), ("b", 30), ("b", 31)], [2], id="heaviest_client_is_growing"),
        pytest.param([("a", 95), ("a", 10)], [0], id="one_client"),
    ],
)
async def test_memory_budget_rejects_heaviest_client(uploads, expected_rejected_indices):
    budget = MemoryBudget(100)
    body_complete = asyncio.Event()

    async def stall_upload(client_key, size_bytes):
        with budget.open_reservation() as reservation:
            reservation.client_key = client_key
            reservation.resize(size_bytes)
            async with reservation.allow_eviction():
                await body_complete.wait()

    tasks = [asyncio.create_task(stall_upload(*upload)) for upload in uploads]
    await asyncio.wait([tasks[index] for index in expected_rejected_indices], timeout=30)
    rejected_indices = [index for index, task in enumerate(tasks) if task.done()]
    body_complete.set()
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert rejected_indices == expected_rejected_indices
    assert [index for index, result in enumerate(results) if isinstance(result, ServiceUnavailable)] == rejected_indices


def test_complete_uploads_of_one_client_leave_capacity_for_another():
    budget = MemoryBudget(100, max_client_fraction=0.75)
    with budget.open_reservation() as first, budget.open_reservation() as second, budget.open_reservation() as other:
        other.client_key = "other"
        first.resize(50)
        with pytest.raises(ServiceUnavailable, match="memory budget"):
            second.resize(26)
        second.resize(25)
        other.resize(25)
