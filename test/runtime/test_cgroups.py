"""A container's limits, read from trees of files like those that Linux shows."""

import numpy as np
import pytest
import torch

import torchloom
from torchloom.runtime import cgroups, memory

UNLIMITED = 9223372036854771712  # what version 1 shows
VERSION_2 = [("/", "v2", "cgroup2", "rw,nsdelegate")]


def version_1(root):
    return [
        (root, "cpuset", "cgroup", "rw,cpuset"),
        (root, "cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"),
        (root, "memory", "cgroup", "rw,memory"),
        ("/", "unified", "cgroup2", "rw"),
    ]


def quota(folder, microseconds):
    prefix = f"cpu,cpuacct/{folder}/cpu.cfs"
    return {f"{prefix}_quota_us": microseconds, f"{prefix}_period_us": 100000}


@pytest.fixture
def container(tmp_path, monkeypatch):
    def set_up(groups, mounts, files):
        top = tmp_path / "sys fs"
        escaped = str(top).replace(" ", r"\040")
        lines = ["20 1 8:1 / / rw - ext4 /dev/sda1 rw"] + [
            f"30 20 0:27 {root} {escaped}/{place} rw shared:4 - {kind} cgroup {options}"
            for root, place, kind, options in mounts
        ]
        files = files | {"self/cgroup": groups, "self/mountinfo": "\n".join(lines)}
        for name, text in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{text}\n")
        monkeypatch.setattr(cgroups, "PROCESS", top / "self")
        memory._limits.cache_clear()

    yield set_up
    memory._limits.cache_clear()


CONTAINERS = {
    "version 2": ("0::/", VERSION_2, {"v2/cpu.max": "250000 100000", "v2/memory.max": 99}, 2, 99),
    "less than a core": ("0::/", VERSION_2, {"v2/cpu.max": "10000 100000"}, 1, None),
    "unlimited": ("0::/", VERSION_2, {"v2/cpu.max": "max 100", "v2/memory.max": "max"}, None, None),
    "nested": (
        "0::/pod/app/job",
        VERSION_2,
        {
            "v2/pod/cpu.max": "150000 50000",
            "v2/pod/app/cpu.max": "800000 100000",
            "v2/pod/app/job/cpu.max": "max 100000",
            "v2/pod/other/cpu.max": "100000 100000",
            "v2/pod/memory.max": 500,
            "v2/pod/app/job/memory.max": 400,
        },
        3,
        400,
    ),
    "outside the namespace": ("0::/../other", VERSION_2, {"v2/memory.max": 99}, None, None),
    "version 1 on the host": (
        "5:cpuset:/c\n4:memory:/m/n\n3:cpu,cpuacct:/a/b\n0::/",
        version_1("/"),
        quota("a/b", -1)
        | quota("a", 400000)
        | quota("c", 100000)
        | {"memory/m/n/memory.limit_in_bytes": UNLIMITED, "memory/m/memory.limit_in_bytes": 700},
        4,
        700,
    ),
    "version 1 in Docker": (
        "4:memory:/docker/f00\n3:cpu,cpuacct:/docker/f00",
        version_1("/docker/f00"),
        quota(".", 200000)
        | {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/memory.stat": "cache 1\nhierarchical_memory_limit 600",
        },
        2,
        600,
    ),
    "not mounted": ("0::/app", [], {}, None, None),
    "garbled": ("?\n0::/", VERSION_2, {"v2/cpu.max": "1 0", "v2/memory.max": ""}, None, None),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_limits_are_read(container, name):
    *description, cores, size = CONTAINERS[name]
    container(*description)
    assert (cgroups.cpu_limit(), cgroups.memory_limit()) == (cores, size)


def test_a_system_without_the_files_has_no_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    assert (cgroups.cpu_limit(), cgroups.memory_limit()) == (None, None)


def test_a_result_beyond_the_containers_memory_is_refused(container):
    any_length = ({0: torch.export.Dim.DYNAMIC},)
    program = torchloom.compile(lambda x: x + 1, torch.ones(4), dynamic_shapes=any_length)
    container("0::/", VERSION_2, {"v2/memory.max": 10_000_000})
    for ones in (torch.ones, lambda length: np.ones(length, "f4")):
        assert program(ones(2_000_000)).sum() == 4_000_000
        with pytest.raises(torchloom.InputError, match="container's limit is 10,000,000 bytes"):
            program(ones(3_000_000))
