"""Whatever runs under DeepSpeed's own XPU class runs under ours, and gives the same."""

import ast
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.rigs.launch import launch

DEEPSPEED = Path(find_spec("deepspeed").origin).parent
# Each file of DeepSpeed that carries on when an op is missing, and the scenario that goes there.
PROBES = {
    "checkpoint/aio_io.py": "converter's aio",
    "comm/ccl.py": "ccl",
    "comm/custom_collective.py": "custom collective",
    "comm/torch.py": "shared memory",
    "env_report.py": "ds_report",
    "io/zip_plan.py": "fast checksum",
    "module_inject/segment_ki.py": "fused_glu",
    "ops/transformer/inference/op_binding/workspace.py": "workspace",
    "runtime/hybrid_engine.py": "hybrid engine",
}
SAME = [*PROBES.values(), "a missing op", "flash attention", "profiler ranges"]
ASKS_FOR_AN_OP = re.compile(
    r"(get|create)_op_builder\(|__compatible_ops__\.|probe_is_compatible\(|WorkspaceOp(\(\)|, self)"
)


@pytest.fixture(scope="module")
def runs():
    job = Path(__file__).parent / "jobs" / "probes.py"
    stock, ours = (launch(job, device="xpu", env=env) for env in ({"DS_XPU_DISABLE": "1"}, {}))
    assert stock.scenario("class")[0] == "XPU_Accelerator"
    assert ours.scenario("class")[0] == "XpuAccelerator"
    return stock, ours


@pytest.mark.slow
@pytest.mark.parametrize("probe", SAME)
def test_a_probe_ends_as_it_does_under_the_stock_class(runs, probe):
    stock, ours = runs
    assert ours.scenario(probe) == stock.scenario(probe)


@pytest.mark.slow
def test_we_have_every_op_and_capability_of_the_stock_class(runs):
    stock, ours = (run.scenario("builders")[0] for run in runs)
    assert "fused_adam" in stock and set(stock) <= set(ours)
    stock, ours = (run.scenario("capabilities")[0] for run in runs)
    assert "is_bf16_supported" in stock
    assert {name: ours[name] for name in stock if stock[name] not in ("False", "()")} == {
        name: answer for name, answer in stock.items() if answer not in ("False", "()")
    }


def forgives_a_failed_load(source):
    """Whether a `try` around an op's loading has a handler that does not simply raise."""
    return any(
        re.search(r"Builder\(\)|builder\(?\)?\.load\(", ast.unparse(node.body))
        and not all(isinstance(handler.body[-1], ast.Raise) for handler in node.handlers)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Try)
    )


def test_every_probe_of_the_installed_deepspeed_has_a_scenario():
    found = set()
    for path in DEEPSPEED.rglob("*.py"):
        name, source = path.relative_to(DEEPSPEED).as_posix(), path.read_text()
        if name.startswith(("accelerator/", "ops/op_builder/", "ops/__init__.py")):
            continue
        if ASKS_FOR_AN_OP.search(source) or (
            "Builder" in source and forgives_a_failed_load(source)
        ):
            found.add(name)
    assert found == set(PROBES)
