import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from ds_xpu.op_builder.catalog import builder_class
from ds_xpu.op_builder.support import OPS

UPSTREAM = Path(find_spec("deepspeed").origin).parent / "ops" / "op_builder"


def test_every_builder_of_the_installed_deepspeed_is_listed_under_its_name():
    paths = [path for folder in ("", "cpu", "xpu") for path in (UPSTREAM / folder).glob("*.py")]
    pattern = r"class (\w+Builder)\(.*\n(?:.*\n){0,6}?    NAME = [\"'](\w+)"
    upstream = dict(pair for path in paths for pair in re.findall(pattern, path.read_text()))
    del upstream["NotImplementedBuilder"]
    assert {name: builder_class(name).NAME for name in OPS} == upstream


@pytest.mark.parametrize("name", ["FusedGLUBuilder", "CCLCommBuilder", "NextYearsBuilder"])
def test_an_op_that_we_lack_says_what_to_use(name):
    builder = builder_class(name)()
    assert isinstance(builder, builder_class("NotImplementedBuilder"))
    assert not builder.is_compatible()
    with pytest.raises(NotImplementedError, match=rf"{builder.NAME} op .* Instead: .*torch"):
        builder.load()
    with pytest.raises(ValueError):
        builder.load()


def test_how_an_op_runs_does_not_depend_on_its_note():
    reworded = {op.name: op._replace(note="SYCL kernel").compiled for op in OPS.values()}
    assert reworded["fused_adam"] and reworded["cpu_lion"]
    assert not (reworded["random_ltd"] or reworded["gds"])


def test_nvme_without_libaio_names_the_package(monkeypatch):
    monkeypatch.setenv("CFLAGS", "-nostdinc")
    builder = builder_class("AsyncIOBuilder")()
    assert not builder.is_compatible()
    with pytest.raises(RuntimeError, match="Install libaio-dev"):
        builder.load()


def test_a_host_op_without_a_compiler_says_so(monkeypatch):
    monkeypatch.setenv("CXX", "no-g++")
    with pytest.raises(RuntimeError, match=r"cpu_lion op cannot be built: no-g\+\+ is not on PATH"):
        builder_class("CPULionBuilder")().load()


def test_flash_attention_loads_as_deepspeeds_callers_load_it():
    q = torch.rand(1, 2, 4, 8)
    attention = builder_class("FlashAttentionBuilder")().load(verbose=False).flash_attn_func_v2
    expected = (q @ q.mT * 0.5).softmax(dim=-1) @ q
    torch.testing.assert_close(attention(q, q, q, 0.0, 0.5, False), expected)


def test_a_killed_builders_lock_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    (tmp_path / "cpu_lion").mkdir()
    (tmp_path / "cpu_lion/lock").touch()
    stock = "deepspeed.ops.op_builder.cpu.CPULionBuilder.load"
    monkeypatch.setattr(stock, lambda *_, **__: (tmp_path / "cpu_lion/lock").exists())
    assert builder_class("CPULionBuilder")().load() is False
