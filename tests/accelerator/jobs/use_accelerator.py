"""Uses the accelerator as DeepSpeed does, on host devices or XPUs."""

import inspect
import os
import warnings
from types import ModuleType

import deepspeed
import torch
from deepspeed.accelerator.abstract_accelerator import DeepSpeedAccelerator
from deepspeed.utils.nvtx import instrument_w_nvtx

from tests.rigs import simulated_xpu
from tests.rigs.worker import run_scenarios

MEGABYTE = 1 << 20
NONE = type(None)

accelerator = deepspeed.get_accelerator()
deepspeed.init_distributed()
device = accelerator.current_device_name()
on_xpu = accelerator.device_name() == "xpu"


def return_types():
    """Calls each method. The types are those of DeepSpeed's CUDA class, which callers assume."""
    stream, event = (torch.Stream, torch.Event) if on_xpu else (NONE, NONE)
    tensor = torch.zeros(1)
    calls = {
        bool: """is_synchronized_device use_host_timers resolves_data_dependency is_available
            handles_memory_backpressure is_bf16_supported is_fp16_supported is_fp64_supported
            is_triton_supported on_accelerator is_pinned prefer_triton_grouped_mm
            is_graph_capture_supported is_current_stream_capturing""",
        int: """current_device device_count initial_seed memory_allocated max_memory_allocated
            memory_cached max_memory_cached memory_reserved max_memory_reserved total_memory
            available_memory pin_memory_alignment""",
        str: """device_name current_device_name communication_backend_name op_builder_dir
            get_compile_backend""",
        list: "supported_dtypes export_envs visible_devices_envs",
        tuple: "supported_subchannel_quantization_formats",
        dict: "memory_stats",
        type: "get_op_builder build_extension",
        torch.device: "device",
        torch.Tensor: "get_rng_state pin_memory pin_empty pin_empty_like",
        torch.Generator: "default_generator",
        ModuleType: "random",
        stream: "current_stream default_stream",
        # Callers ignore what these return, or only pass it on.
        object: """set_device synchronize set_rng_state manual_seed manual_seed_all empty_cache
            reset_max_memory_allocated reset_max_memory_cached reset_peak_memory_stats stream
            range_push range_pop lazy_call create_op_builder set_visible_devices_envs
            set_compile_backend unpin_memory get_grouped_mm get_training_quantization_config""",
    }
    arguments = {
        "device_index": accelerator.current_device(),
        "new_state": accelerator.get_rng_state(),
        "stream": accelerator.current_stream(),
        "tensor": tensor,
        "dtype": torch.half,
        "seed": 1,
        "msg": "range",
        "callback": dict,
        "class_name": "FusedAdamBuilder",
        "backend": "inductor",
        "format_name": "fp8",
        "current_env": {},
        "local_accelerator_ids": [0],
    }
    results = {}
    for expected, names in calls.items():
        for name in names.split():
            wanted = inspect.signature(getattr(DeepSpeedAccelerator, name)).parameters
            keywords = {key: arguments[key] for key in wanted if key in arguments}
            results[name] = getattr(accelerator, name)(**keywords), expected
    for name in "BFloat16", "Byte", "Float", "Half", "Int", "Long":
        results[f"{name}Tensor"] = getattr(accelerator, f"{name}Tensor")([1]), torch.Tensor
    for name, expected in ("Stream", stream), ("Event", event):
        make = getattr(accelerator, name)
        results[name] = make and make(), expected

    interface = {name for name in dir(DeepSpeedAccelerator) if not name.startswith("_")}
    return {
        "wrong": [name for name, (value, kind) in results.items() if not isinstance(value, kind)],
        "not_called": sorted(interface - results.keys()),
    }


def identity():
    return {
        "device": device,
        "index": accelerator.current_device(),
        "count": accelerator.device_count(),
        "backend": torch.distributed.get_backend(),
        "cpus": len(os.sched_getaffinity(0)),
    }


def profiler_ranges():
    @instrument_w_nvtx
    def outer():
        accelerator.range_push("inner")
        accelerator.range_pop()

    accelerator.range_push("opened before the profiler")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        outer()
        accelerator.range_pop()
    return {event.name: event.cpu_parent and event.cpu_parent.name for event in profile.events()}


def forked_rng():
    with accelerator.random().fork_rng(devices=[accelerator.current_device()] if on_xpu else []):
        inside = torch.rand(1, device=device).item()
    return inside, torch.rand(1, device=device).item()


def fp16_step():
    model = torch.nn.Linear(4, 4)
    config = {"train_micro_batch_size_per_gpu": 1, "fp16": {"enabled": True, "loss_scale": 1}}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    losses = []
    for _ in range(2):
        loss = engine(torch.ones(1, 4, dtype=torch.half, device=device)).square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def memory():
    peaks = []
    for reset in accelerator.reset_max_memory_allocated, accelerator.reset_max_memory_cached:
        torch.empty(64 * MEGABYTE, dtype=torch.uint8, device=device)
        peak = accelerator.max_memory_allocated()
        reset()
        peaks.append((peak - accelerator.max_memory_allocated()) // MEGABYTE)
    return peaks


def free_memory():
    def unsupported(device):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    # What the driver would say with another process on the card, and then under WSL.
    torch.xpu.mem_get_info = lambda device: (12345, accelerator.total_memory())
    reported = accelerator.available_memory()
    torch.xpu.mem_get_info = unsupported
    unreserved = accelerator.total_memory() - accelerator.memory_reserved()
    return reported, accelerator.available_memory() == accelerator.available_memory() == unreserved


def default_stream():
    first = accelerator.current_stream()
    with accelerator.stream(accelerator.Stream()):
        return accelerator.default_stream() == first, accelerator.current_stream() == first


def pinning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tensors = torch.ones(4), accelerator.pin_memory(torch.ones(4))
        return [accelerator.is_pinned(tensor) for tensor in tensors]


def precisions():
    from tests.rigs.simulated_xpu import devices

    fp64 = []
    for supported in False, True:
        devices.set_fp64(supported)
        fp64.append(accelerator.is_fp64_supported())
    properties = devices.properties(0)
    properties.has_fp16 = False
    torch.xpu._get_device_properties = lambda index: properties
    return fp64, accelerator.is_fp16_supported(), list(map(str, accelerator.supported_dtypes()))


scenarios = [identity, profiler_ranges, forked_rng, fp16_step]
if on_xpu:
    scenarios += [default_stream, memory, pinning]
scenarios.append(return_types)
if simulated_xpu.is_active():
    scenarios += [free_memory, precisions]
run_scenarios({scenario.__name__: scenario for scenario in scenarios})
