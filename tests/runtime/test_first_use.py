"""The check at first use, on Intel's CPU device standing in for a GPU that does compute."""

import shutil
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ds_xpu import ops, settings
from ds_xpu.ops.core import first_use
from ds_xpu.ops.core.cases import all_cases
from ds_xpu.ops.core.dispatch import torch_ops_only
from ds_xpu.runtime import kernels
from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.programs import Program, build
from ds_xpu.runtime.queues import OPENERS, SyclQueue, host_queue

LOADED = {}


class StandIn(SyclQueue):
    def __init__(self, gpu, miscompiled):
        super().__init__(host_queue, on_host=True)
        self.geometry = self.geometry._replace(cpu_layout=False)
        self.gpu, self.miscompiled, self.launches = gpu, miscompiled, 0

    def load(self, program, name):
        name = self.miscompiled.get(name, name)
        if name not in LOADED:
            LOADED[name] = SyclQueue(host_queue, on_host=True).load(program, name)
        return LOADED[name]

    def launch(self, *arguments):
        self.launches += 1
        super().launch(*arguments)


@pytest.fixture
def new_run(tmp_path, monkeypatch):
    """Starts afresh, as another process would, on this GPU and one cache."""
    build(Program("lion", cpu_layout=False))
    (tmp_path / "cache").mkdir(0o755)
    for entry in settings.cache_dir().glob("*-lion-gpu.spv"):
        shutil.copy(entry, tmp_path / "cache")
    monkeypatch.setenv("DS_XPU_CACHE", str(tmp_path / "cache"))

    def start(gpu="Arc, driver 1", **miscompiled):
        queue = StandIn(gpu, miscompiled)
        monkeypatch.setitem(OPENERS, "cpu", lambda device: queue)
        monkeypatch.setattr(kernels, "_outcomes", {})
        return queue

    return start


def step(dtype=torch.float32):
    param, grad, exp_avg = torch.ones(3, 8, dtype=dtype, device="cpu")
    ops.lion_step([param], [grad], [exp_avg], lr=0.5, betas=(0.9, 0.9))
    assert param.tolist() == [0.5] * 8


def test_it_runs_once_for_each_kernel_model_and_driver(new_run):
    def checks(gpu, dtype=torch.float32):
        queue = new_run(gpu)
        step(dtype), step(dtype)
        return queue.launches - 2

    assert [checks("Arc, driver 1"), checks("Arc, driver 1")] == [1, 0]
    assert [checks("Arc, driver 2"), checks("Max, driver 1"), checks(None)] == [1, 1, 0]
    assert checks("Arc, driver 1", torch.bfloat16) == 1


def test_it_leaves_no_mark_on_the_caller(new_run):
    seen = Counter()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen[function] += 1
            return function(*args, **(kwargs or {}))

    queue, random_state, launches = new_run(), torch.get_rng_state(), kernels.launch_counts()
    with Watching(), torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        kernels.load(torch.device("cpu"), "lion", "lion_fp32")
    assert queue.launches == 1 and not seen
    assert torch.equal(torch.get_rng_state(), random_state)
    assert kernels.launch_counts() == launches


def test_a_wrong_kernel_never_gets_the_users_tensors_and_is_tried_again(
    new_run, monkeypatch, caplog
):
    queue = new_run(lion_bf16="lion_fp16")
    with pytest.raises(KernelError, match=r"lion_bf16 failed its check on Arc, driver 1: \d+ of"):
        step(torch.bfloat16)
    monkeypatch.setenv("DS_XPU_REQUIRE_KERNELS", "0")
    step(torch.bfloat16)
    assert "slower torch ops" in caplog.text and "Please report" in caplog.text
    assert queue.launches == 1

    queue = new_run()
    step(torch.bfloat16)
    assert queue.launches == 2


def test_a_kernel_with_no_case_is_refused(new_run, monkeypatch):
    new_run()
    monkeypatch.setattr(first_use, "cases_of", lambda stem: [])
    with pytest.raises(KernelError, match="no case launches it"):
        step()


def test_a_cache_that_cannot_be_written_costs_no_warning(new_run, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(kernels.cache, "_publish", refuse)
    for _ in range(2):
        queue = new_run()
        step()
        assert queue.launches == 2
    assert caplog.messages == []


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_a_case_repeats_and_needs_no_defaults_or_random_numbers(case):
    random_state = torch.get_rng_state()
    with torch_ops_only():
        torch.set_default_dtype(torch.bfloat16)
        try:
            with torch.device("meta"):
                problem = case.on("cpu", repeats=8)
            results = problem.run()
        finally:
            torch.set_default_dtype(torch.float32)
    case.check(results)
    assert torch.equal(torch.get_rng_state(), random_state)
