import re

from ds_xpu.report.explain import signatures
from tests.rigs.tools import REPO

AREAS = (
    "pci|nodes|level-zero|opencl|sycl|torch|deepspeed|legacy|env|compiler|host"
    "|build|selftest|config|plan|hostfile|log|report"
)


def test_the_manual_explains_exactly_the_ids_that_exist():
    source = "".join(path.read_text() for path in REPO.glob("ds_xpu/report/**/*.py"))
    existing = set(re.findall(rf'"((?:{AREAS})\.[a-z-]+)"', source))
    existing |= {signature.id for signature in signatures()}
    manual = "".join(path.read_text() for path in REPO.glob("docs/*.md"))
    assert (
        set(re.findall(rf"^\| `((?:{AREAS})\.[a-z0-9-]+)` \| \S", manual, re.MULTILINE)) == existing
    )


def test_every_check_of_a_machine_is_in_one_of_those_areas(computer):
    assert all(re.fullmatch(rf"({AREAS})\.[a-z-]+", check.id) for check in computer.report().checks)
