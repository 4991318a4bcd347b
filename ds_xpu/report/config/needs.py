"""The ops that a config makes DeepSpeed load, and whether they exist here."""

from collections.abc import Iterator

from ds_xpu.op_builder.catalog import builder_class
from ds_xpu.op_builder.support import OPS
from ds_xpu.report.config.features import offloads_to
from ds_xpu.report.config.parser import Parsed
from ds_xpu.report.config.source import Config
from ds_xpu.report.findings import Check, fix

# By optimizer, its builder on the device and its builder when offloaded.
_OPTIMIZER_BUILDERS = {
    "adam": ("FusedAdamBuilder", "CPUAdamBuilder"),
    "adamw": ("FusedAdamBuilder", "CPUAdamBuilder"),
    "muon": ("FusedAdamBuilder", "CPUAdamBuilder"),
    "lion": ("FusedLionBuilder", "CPULionBuilder"),
    "lamb": ("FusedLambBuilder", "FusedLambBuilder"),
    "adagrad": (None, "CPUAdagradBuilder"),
}


def check_needs(config: Config, parsed: Parsed) -> list[Check]:
    needs = dict(_builders(config, parsed))
    checks = [
        Check("config.ops", "fail", f"{setting} works only on NVIDIA GPUs.", "Remove it.")
        for setting in _cuda_only(parsed)
    ]
    for builder, setting in needs.items():
        op = OPS[builder]
        if op.provider == "unavailable":
            summary = f"{setting} needs the op {op.name}, which Intel GPUs lack."
            checks.append(Check("config.ops", "fail", summary, f"Instead, {op.note}."))
        elif not builder_class(builder)().is_compatible():
            summary = f"{setting} needs the op {op.name}, which this machine cannot build."
            command = "sudo apt install g++" + " libaio-dev" * (op.name == "async_io")
            checks.append(Check("config.ops", "fail", summary, fix("Where the job runs:", command)))
    names = ", ".join(OPS[builder].name for builder in needs)
    return checks or [Check("config.ops", "ok", f"It needs {names or 'no compiled op'}.")]


def _builders(config: Config, parsed: Parsed) -> Iterator[tuple[str, str]]:
    zero = parsed.zero_config
    offloaded = offloads_to(zero.offload_optimizer) is not None
    on_device, on_host = _OPTIMIZER_BUILDERS.get(parsed.optimizer_name, (None, None))
    builder = on_host if offloaded else on_device
    if builder and not (parsed.optimizer_params or {}).get("torch_adam"):
        yield builder, f"The optimizer {parsed.optimizer_name}"
    if zero.stage == 3:
        if "nvme" in (offloads_to(zero.offload_optimizer), offloads_to(zero.offload_param)):
            yield "AsyncIOBuilder", "NVMe offload"
        weights = zero.zero_quantized_weights or zero.zero_quantized_nontrainable_weights
        if weights or zero.zero_quantized_gradients:
            yield "QuantizerBuilder", "ZeRO++"
    if (config.get("aio") or {}).get("use_gds"):
        yield "GDSBuilder", "aio.use_gds"
    if parsed.compile_config.deepcompile:
        yield "DeepCompileBuilder", "compile.deepcompile"
    if parsed.hybrid_engine.enabled:
        yield "InferenceBuilder", "hybrid_engine"
    routing = parsed.data_efficiency_config.get("data_routing", {})
    if parsed.data_efficiency_enabled and routing.get("random_ltd", {}).get("enabled"):
        yield "RandomLTDBuilder", "random_ltd"


def _cuda_only(parsed: Parsed) -> Iterator[str]:
    if parsed.deterministic_mode:
        yield "deterministic_mode"
    offload = parsed.zero_config.offload_optimizer
    if offload and offload.super_offload:
        yield "super_offload"
