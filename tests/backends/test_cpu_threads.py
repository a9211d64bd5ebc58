"""How many threads the CPU kernels use, and what they read about the machine. Nothing is timed."""

import subprocess

import _jaxrnn
import numpy as np
import pytest
from compilers import COMPILER, HERE, LIB


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    program = tmp_path_factory.mktemp("probe") / "probe"
    names = "caches", "processors", "team", "thread_budget"
    sources = [HERE / "runtime_probe.cc", *(LIB / f"runtime/{name}.cc" for name in names)]
    subprocess.run(
        [*COMPILER, "-pthread", "-I", LIB, "-x", "c++", "-", "-o", program],
        input="".join(f'#include "{source}"\n' for source in sources),
        text=True,
        check=True,
    )

    def run(*arguments):
        output = subprocess.check_output([program, *map(str, arguments)], timeout=60)
        return list(map(int, output.split()))

    return run


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


VERSION_2 = "30 23 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
VERSION_1 = """\
35 30 0:31 {0} /cg/cpuset rw - cgroup cgroup rw,cpuset
36 30 0:32 {0} /cg/cpu rw master:9 - cgroup cgroup rw,cpu,cpuacct
37 30 0:33 / /cg/unified rw - cgroup2 cgroup2 rw"""


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50_000}


@pytest.mark.parametrize(
    ("mounts", "cgroups", "files", "processors"),
    [
        (VERSION_2, "0::/", {"cpu.max": "200000 100000"}, 2),
        (VERSION_2, "0::/", {"cpu.max": "max 100000"}, None),
        (VERSION_2, "0::/", {"cpu.max": "10000 100000"}, 1),
        (VERSION_2, "0::/", {"cpu.max": "260000 100000"}, 3),
        (VERSION_2, "0::/", {"cpu.max": "100000 0"}, None),
        (VERSION_2, "0::/a/b", {"a/cpu.max": "3000 1000", "a/b/cpu.max": "8000 1000"}, 3),
        (VERSION_2, "0::/a/b:c", {"a/cpu.max": "max 1000", "a/b:c/cpu.max": "5000 1000"}, 5),
        (VERSION_2, "0::/a", {"other/cpu.max": "1000 1000"}, None),
        (VERSION_1.format("/"), "2:cpu,cpuacct:/a\n0::/", version_1("cpu/a", -1), None),
        (
            VERSION_1.format("/"),
            "3:cpuset:/b\n2:cpu,cpuacct:/a/b\n0::/",
            version_1("cpu/a", 200_000) | version_1("cpu/a/b", -1) | version_1("cpu/b", 50_000),
            4,
        ),
        # Without a cgroup namespace, a container sees its own cgroup at the mount point.
        (VERSION_1.format("/pods/x"), "2:cpu,cpuacct:/pods/x", version_1("cpu", 300_000), 6),
        (VERSION_1.format("/pods/x"), "2:cpu,cpuacct:/pods/xy", version_1("cpu", 300_000), None),
        ("", "", {}, None),
    ],
)
def test_the_quota_is_the_tightest_above_the_process(
    mounts, cgroups, files, processors, probe, tmp_path
):
    write(tmp_path / "proc/self", {"mountinfo": mounts, "cgroup": cgroups})
    write(tmp_path / "cg", files)
    assert probe("quota", tmp_path) == [processors or 0]


@pytest.mark.parametrize(
    ("core", "sharers", "level2"), [("1", "1", 2048), ("10,01", "10,01", 2048), ("1", "0f", 512)]
)
def test_a_cache_is_divided_among_cores_but_not_their_threads(
    core, sharers, level2, probe, tmp_path
):
    assert probe("caches", tmp_path) == [32 << 10, 512 << 10]
    caches = [
        (1, "Data", "48K", core),
        (1, "Instruction", "64K", core),
        (2, "Unified", "2048K", sharers),
        (3, "Unified", "99999K", "ff"),
    ]
    for n, cache in enumerate(caches):
        names = "level", "type", "size", "shared_cpu_map"
        write(tmp_path / f"index{n}", dict(zip(names, cache, strict=True)))
    assert probe("caches", tmp_path) == [48 << 10, level2 << 10]


@pytest.mark.parametrize(
    ("processors", "wanted", "allowed"),
    [
        (64, [40, 24], [40, 24]),
        (64, [64] * 8, [8] * 8),
        (8, [8, 2], [6, 1]),
        (2, [2] * 4, [1] * 4),
    ],
)
def test_teams_in_one_process_share_the_processors(processors, wanted, allowed, probe):
    assert probe("shares", processors, *wanted) == allowed


@pytest.mark.parametrize("processors", [2, 64])
def test_a_quiet_machine_keeps_every_thread(processors, probe):
    """A steady loss of a twentieth, and a stall of 3 ms now and then, are only noise."""
    assert set(probe("history", processors, *[100, 0.95 * processors, 3, 0] * 20)) == {processors}


def test_two_threads_that_share_a_processor_for_a_moment_both_stay(probe):
    assert set(probe("history", 2, *[200, 2, 40, 1] * 10)) == {2}


@pytest.mark.parametrize(
    ("processors", "free", "settled"), [(64, 2, 2), (64, 24, 24), (2, 0.5, 1), (2, 1.4, 1)]
)
def test_a_team_shrinks_to_the_free_processors_and_grows_back(processors, free, settled, probe):
    crowded, quiet = np.split(
        probe("history", processors, 10_000, free, 1500, processors), [10_000]
    )
    assert crowded[:120].min() == crowded.min() == settled
    assert crowded[120:].max() == 2 * settled  # it keeps trying for more, but only a little more
    assert 0 < np.mean(crowded[2000:] > settled) < 0.05
    assert set(quiet[1000:]) == {processors}


@pytest.mark.skipif(_jaxrnn.cpu_threads()["processors"] < 2, reason="needs two processors")
def test_helpers_leave_and_return_within_a_call(probe):
    *sizes, wrong_jobs = probe("team")
    assert sizes == [2, 1, 2, 1]  # at first, crowded out, invited again, and with a busy pool
    assert wrong_jobs == 0
