"""Offload learns as the resident job does, on our kernels and within the host's memory."""

from pathlib import Path

import pytest

from ds_xpu.hardware import ram
from tests.rigs.launch import launch


@pytest.fixture(
    scope="module", params=[2, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 4))]
)
def run(request):
    job = Path(__file__).parent / "jobs/offload.py"
    return launch(job, device="xpu", ranks=request.param, check=False)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("state", ["fp32", "bf16", "lean"])
def test_it_equals_the_resident_job_and_resumes_exactly(run, state, stage):
    for found in run.scenario(f"{state}, ZeRO-{stage}"):
        # Stochastic rounding draws other noise in chunks, which leaves the mean as it is.
        assert found["error"] < (1e-5 if state == "fp32" else 0.5)
        assert found["share"] == pytest.approx(1, abs=1e-5 if state == "fp32" else 0.06)
        assert found["skipped"] == 1 and found["resumed"] and found["on the host"]
        assert found["updates"] > 10


@pytest.mark.parametrize("stage", [2, 3])
def test_a_lean_checkpoint_has_about_four_bytes_for_each_parameter(run, stage):
    assert 4 < run.scenario(f"lean, ZeRO-{stage}")[0]["saved bytes"] < 4.4


def test_a_job_that_cannot_fit_the_ram_is_refused_before_it_allocates(run):
    assert all(
        "Offload needs" in each and "AdamW8bit" in each for each in run.scenario("too little RAM")
    )


@pytest.mark.parametrize(
    ("listing", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/job/step",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path, listing, folder, names):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"{listing}\n")
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    limit, used, cache = names
    for name, text in {limit: "1000\n", used: "700\n", "memory.stat": f"{cache} 300\n"}.items():
        (group / name).write_text(text)
    assert (ram.total(tmp_path), ram.available(tmp_path)) == (1000, 600)
