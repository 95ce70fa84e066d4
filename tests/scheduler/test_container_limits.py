"""Thread counts and the memory limit follow a container's limits."""

import os

import pytest
from harness import X_TO_Y, serve, write_expression

from pyruntime.common import cgroups
from pyruntime.options.resolve import parse_options

MIB = 1 << 20
CORES = len(os.sched_getaffinity(0))

V1_MOUNTS = """\
37 36 0:33 {root} {at}/cpu,cpuacct rw,relatime shared:9 - cgroup cgroup rw,cpu,cpuacct
40 36 0:36 {root} {at}/memory rw,relatime - cgroup cgroup rw,memory
46 36 0:42 / {at}/unified rw,relatime - cgroup2 cgroup2 rw
"""
V1_GROUPS = "4:memory:/pod/app\n2:cpu,cpuacct:/pod/app\n0::/\n"
V2_MOUNTS = "25 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 25 0:26 {root} {at} rw - cgroup2 cgroup2 rw\n"


def v1(folder, quota, memory):
    return {
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 100_000,
        f"memory/{folder}/memory.limit_in_bytes": memory,
    }


def v2(folder, quota, memory):
    return {f"{folder}/cpu.max": f"{quota} 100000", f"{folder}/memory.max": memory}


def process_in(folder, mounts, root, groups, files):
    files = files | {"cgroup": groups, "mountinfo": mounts.format(root=root, at=folder)}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}".rstrip() + "\n")
    return folder


@pytest.mark.parametrize(
    "layout",
    [
        (V1_MOUNTS, "/pod/app", V1_GROUPS, v1(".", 50_000, MIB)),
        (V1_MOUNTS, "/", V1_GROUPS, v1("pod", 50_000, MIB) | v1("pod/app", -1, 2**63 - 4096)),
        (V2_MOUNTS, "/", "0::/", v2(".", 50_000, MIB)),
        (V2_MOUNTS, "/", "0::/pod/app", v2("pod", 50_000, MIB) | v2("pod/app", "max", "max")),
    ],
    ids=["v1 container", "v1 parent", "v2 container", "v2 parent"],
)
def test_limits_are_found(tmp_path, layout):
    process = process_in(tmp_path, *layout)
    assert (cgroups.usable_cores(process), cgroups.memory_limit(process)) == (1, MIB)


def test_no_limit_leaves_every_core(tmp_path):
    assert (cgroups.usable_cores(tmp_path), cgroups.memory_limit(tmp_path)) == (CORES, None)
    process = process_in(tmp_path, V2_MOUNTS, "/", "0::/", v2(".", "max", "max"))
    assert (cgroups.usable_cores(process), cgroups.memory_limit(process)) == (CORES, None)


@pytest.mark.parametrize(
    ("limit", "flags", "bound"),
    [
        (None, [], 512 * MIB),
        (2**63 - 4096, [], 512 * MIB),
        (400 * MIB, [], 100 * MIB),
        (400 * MIB, [f"--max-waiting-bytes={300 * MIB}"], 300 * MIB),
    ],
)
def test_default_bound_follows_a_small_memory_limit(monkeypatch, limit, flags, bound):
    monkeypatch.setattr(cgroups, "memory_limit", lambda: limit)
    assert parse_options(["--model-repository=m", *flags]).max_waiting_bytes == bound


@pytest.mark.skipif(CORES < 2, reason="one core cannot be divided")
@pytest.mark.parametrize("chosen", ["", "2"])
def test_instances_divide_the_threads_of_blas_unless_the_user_chose(tmp_path, chosen):
    threads = (
        "np.float32([one['num_threads'] for one in __import__('scipy.linalg') "
        "and __import__('threadpoolctl').threadpool_info() if one['user_api'] == 'blas'])"
    )
    write_expression(tmp_path, "pair", threads, X_TO_Y + "instance_group { count: 2 }")
    env = {"OPENBLAS_NUM_THREADS": chosen, "OMP_NUM_THREADS": "", "MKL_NUM_THREADS": ""}
    with serve(tmp_path, env=env) as server:
        found = set(server.infer("pair", [0])["Y"])
    assert found == {int(chosen or max(1, cgroups.usable_cores() // 2))}
