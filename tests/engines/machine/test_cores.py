import pytest

from edgespec_engines.machine import cores


@pytest.mark.parametrize(("quota", "expected"), [("50000 100000", 1), ("max 100000", 16)])
def test_a_container_s_quota_caps_the_threads(tmp_path, monkeypatch, quota, expected):
    (tmp_path / "cpu.max").write_text(quota + "\n")
    monkeypatch.setattr(cores, "_CONTAINER_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(cores.psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(cores.psutil, "Process", object)
    assert cores.num_cores() == expected


@pytest.mark.parametrize(
    ("count", "draft", "verify"), [(1, 1, 1), (2, 1, 1), (8, 2, 6), (64, 4, 60)]
)
def test_the_embedded_verifier_gets_the_cores_that_the_drafter_leaves(
    monkeypatch, count, draft, verify
):
    monkeypatch.setattr(cores, "num_cores", lambda: count)
    assert (cores.default_draft_threads(), cores.spare_cores(draft)) == (draft, verify)
