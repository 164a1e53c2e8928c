"""Core counting under cgroup quotas, and the default process and worker counts."""

import os

import pytest

from gazeserve.serving.cpu_allocation import allocate_cores, count_usable_cores

AFFINITY_CORE_COUNT = os.process_cpu_count()


@pytest.mark.parametrize(
    ("cgroup_files", "expected_count"),
    [
        pytest.param({}, AFFINITY_CORE_COUNT, id="no_cgroup"),
        pytest.param({"cpu.max": "max 100000\n"}, AFFINITY_CORE_COUNT, id="v2_unlimited"),
        pytest.param({"cpu.max": "50000 100000\n"}, 1, id="v2_half_a_core"),
        pytest.param({"cpu.max": "900000000 100000\n"}, AFFINITY_CORE_COUNT, id="v2_above_affinity"),
        pytest.param({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1, id="v1_one_core"),
        pytest.param(
            {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"},
            AFFINITY_CORE_COUNT,
            id="v1_unlimited",
        ),
    ],
)
def test_count_usable_cores_respects_cgroup_quota(tmp_path, cgroup_files, expected_count):
    (tmp_path / "cpu").mkdir()
    for file_name, content in cgroup_files.items():
        (tmp_path / file_name).write_text(content)
    assert count_usable_cores(tmp_path) == expected_count


def test_count_usable_cores_works_without_process_cpu_count(tmp_path, monkeypatch):
    """Python 3.12, which GPU hosts run, lacks the function."""
    monkeypatch.delattr(os, "process_cpu_count")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 2, 5}, raising=False)
    assert count_usable_cores(tmp_path) == 3


@pytest.mark.parametrize(
    ("core_count", "process_count", "worker_count", "expected_counts"),
    [
        pytest.param(2, None, None, (2, 2), id="2_cores"),
        pytest.param(4, None, None, (4, 2), id="4_cores"),
        pytest.param(4, 4, None, (4, 1), id="explicit_processes"),
        pytest.param(96, None, None, (8, 3), id="96_cores"),
        pytest.param(2, 4, 5, (4, 5), id="explicit_counts"),
        pytest.param(1, None, None, (1, 1), id="1_core"),
    ],
)
def test_allocate_cores_fills_in_missing_counts(core_count, process_count, worker_count, expected_counts):
    assert allocate_cores(core_count, process_count, worker_count) == expected_counts
