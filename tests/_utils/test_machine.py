import psutil
import pytest

from drod._utils import machine


@pytest.mark.parametrize(
    ("files", "affinity", "cores"),
    [
        (["max 100000\n"], 16, 8),
        (["max 100000\n"], 3, 3),
        (["250000 100000\n"], 16, 3),
        (["10000 100000\n"], 16, 1),
        (["-1\n", "100000\n"], 16, 8),
        (["200000\n", "100000\n"], 16, 2),
    ],
)
def test_the_usable_cores_heed_the_affinity_and_a_containers_quota(
    monkeypatch, tmp_path, files, affinity, cores
):
    paths = [tmp_path / str(place) for place in range(len(files))]
    for path, text in zip(paths, files, strict=True):
        path.write_text(text)
    monkeypatch.setattr(machine, "_CGROUP_CPU_QUOTAS", [paths, [tmp_path / "absent"]])
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16 if logical else 8)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: list(range(affinity)), raising=False)
    assert machine.usable_cores() == cores
