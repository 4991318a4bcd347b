import re

from ds_xpu.report.explain import signatures
from tests.rigs.tools import REPO

AREAS = (
    "pci|nodes|level-zero|opencl|sycl|torch|deepspeed|legacy|env|compiler|host"
    "|build|selftest|config|plan|hostfile|log|report"
)
RELEASED = """
resizable-bar render-permission level-zero-loader-missing level-zero-loader-old
level-zero-driver-missing runtime-shadowed runtime-generation ipex-mismatch ipex-traceback
torch-without-xpu device-selector device-order tile-mask sysman level-zero-uninitialized no-xpu
no-gpu-resources onednn-engine fp64 allocation-cap large-allocation out-of-memory
out-of-resources peer-allocation free-memory-query sycl-cache-crash engine-reset device-lost
per-rank-mask average-unsupported dri-by-path fabric-provider worker-affinity group-splitting
ccl-backend no-mpi-launcher long-tmpdir hostfile batch-size deepcompile compiler-mismatch
ocloc-missing stale-accelerator old-deepspeed ipex-adamw trainer-bf16 lightning-stream
lightning-accelerator
"""


def test_the_manual_explains_exactly_the_ids_that_exist():
    source = "".join(path.read_text() for path in REPO.glob("ds_xpu/**/*.py"))
    existing = set(re.findall(rf'"((?:{AREAS})\.[a-z-]+)"', source))
    existing = {name for name in existing if not name.startswith("log.")}
    manual = "".join(path.read_text() for path in REPO.glob("docs/*.md"))
    assert (
        set(re.findall(rf"^\| `((?:{AREAS})\.[a-z0-9-]+)` \| \S", manual, re.MULTILINE)) == existing
    )


def test_the_manual_leads_to_every_id_of_explain():
    manual = (REPO / "docs/report.md").read_text()
    folder = REPO / "ds_xpu/report/explain"
    source = "".join(path.read_text() for path in folder.glob("*.py"))
    names = [
        *re.findall(r'"(log\.[a-z-]+)"', source),
        *(p.name for p in folder.glob("families/*.toml")),
    ]
    names = set(names) - {each.id for each in signatures()}
    assert len(names) > 5 and [name for name in names if f"`{name}`" not in manual] == []


def test_the_ids_of_release_0_1_remain():
    assert {f"log.{name}" for name in RELEASED.split()} <= {each.id for each in signatures()}


def test_every_check_of_a_machine_is_in_one_of_those_areas(computer):
    assert all(re.fullmatch(rf"({AREAS})\.[a-z-]+", check.id) for check in computer.report().checks)
