import pytest

from d3_decide.runtime.machine import linux_threads

PAIRS = {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 32},{n % 32 + 32}" for n in range(64)}


@pytest.mark.parametrize(
    ("cpus", "files", "expected"),
    [
        (range(64), {}, 32),
        ({0, 32, 1}, {}, 2),
        (range(64), {"sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        (range(64), {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (range(64), {"sys/fs/cgroup/cpu.max": "max 100000"}, 32),
        (range(64), {"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": "300000 100000"}, 3),
        (
            range(64),
            {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
        (range(64), {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 32),
    ],
)
def test_threads_follow_cores_affinity_and_quota(tmp_path, cpus, files, expected):
    for name, text in (PAIRS | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n", encoding="utf-8")
    assert linux_threads(set(cpus), tmp_path) == expected
