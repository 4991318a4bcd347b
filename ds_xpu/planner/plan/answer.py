"""From a request to what `plan` says of it, as plain data."""

from dataclasses import asdict, replace
from typing import Any

from ds_xpu.commands.findings import Check, count, gib
from ds_xpu.planner.memory.estimate import USABLE_HOST_SHARE, USABLE_SHARE
from ds_xpu.planner.memory.trace import Model
from ds_xpu.planner.memory.tracer import CHECKPOINTING
from ds_xpu.planner.plan.choices import Request
from ds_xpu.planner.plan.option import Option
from ds_xpu.planner.plan.search import USUAL_LORA_RANK, leanest, ranked, remedies

_SWITCHES = (
    "stage",
    "bf16_masters",
    "moments_8bit",
    "checkpointing",
    "liger",
    "int8_base",
    "nf4_base",
    "offload",
    "offloaded_checkpoints",
    "tiled_mlp",
)
_WIRE_DOMINATES = 0.3  # of a step
_SEVERAL_CHANGES = "No one change is enough. Try more cards and shorter sequences together."


def answer(request: Request, model: Model) -> dict[str, Any]:
    found = ranked(request, model)
    best = next((each for each in found if each.fits), None)
    centre = best or leanest(found)
    shown = _beside(centre, found)
    if not request.job.lora_rank:  # for comparison: it is never chosen unasked
        plain = replace(centre.choice, bf16_masters=False, moments_8bit=False)
        found.append(Option(replace(plain, lora_rank=USUAL_LORA_RANK), request, model))
        shown.append(found[-1])

    parameters = sum(found[0].timeline.sizes)
    checks = [_check_model(request, model, parameters)]
    if model.takes_images:
        summary = "The image encoder's weights are counted, but the memory that images take is not."
        advice = "Count each image's tokens in --seq-len, and leave room for the encoder's pass."
        checks.append(Check("plan.images", "warn", summary, advice))
    checks += _check_plan(best, request, model) if best else [_nothing_fits(centre, request, model)]
    if best:
        checks.append(_check_speed(best, request, model))
    return {
        "checks": [asdict(check) for check in checks],
        "parameters": parameters,
        "seq_len": request.seq_len,
        "checkpoint_bytes": round(best.state.saved()) if best else None,
        "checkpointing_option": CHECKPOINTING,
        "config": best.config if best else None,
        "choices": [_row(each, each is best, each in shown) for each in found],
    }


def _beside(centre: Option, found: list[Option]) -> list[Option]:
    """For each setting of each switch, the option with it that is most like `centre`."""

    def distance(other: Option) -> int:
        return sum(
            getattr(other.choice, name) != getattr(centre.choice, name) for name in _SWITCHES
        )

    nearest: dict[tuple[str, Any], Option] = {}
    for each in sorted(found, key=distance):
        for name in _SWITCHES:
            nearest.setdefault((name, getattr(each.choice, name)), each)
    exact = [each for each in found if each.fits and not each.choice.numerics]
    return [centre, found[0], *exact[:1], *nearest.values()]


def _row(option: Option, is_chosen: bool, is_shown: bool) -> dict[str, Any]:
    return {
        "name": str(option.choice),
        **asdict(option.choice),
        "numerics": option.choice.numerics,
        "parts": {name: round(size) for name, size in option.estimate.parts._asdict().items()},
        "peak_bytes": option.estimate.peak,
        "host_bytes": option.host,
        "tokens_per_second": round(option.tokens_per_second),
        "bytes_sent": round(option.speed.bytes_sent),
        "fits": option.fits,
        "chosen": is_chosen,
        "shown": is_shown,
    }


def _check_model(request: Request, model: Model, parameters: int) -> Check:
    summary = (
        f"{model.family}, {parameters:,} parameters, on {request.gpus} x {request.device.name} "
        f"with {request.micro_batch} x {request.seq_len} tokens on each."
    )
    if model.longest and request.seq_len > model.longest:
        summary += f" The model has only {model.longest} positions."
        return Check("plan.model", "warn", summary, f"Use --seq-len {model.longest} or less.")
    return Check("plan.model", "ok", summary)


def _check_plan(best: Option, request: Request, model: Model) -> list[Check]:
    summary = (
        f"It peaks at {gib(best.estimate.peak)} of {gib(request.device.memory)}, "
        f"in {best.estimate.phase}, and needs {gib(best.host)} of host memory. "
        f"A checkpoint takes {gib(best.state.saved())} of disk, and a new one is written before "
        "an old one goes."
    )
    checks = [Check("plan.fit", "ok", summary)]
    if changes := best.choice.numerics:
        summary = f"This changes the numerics: {'; '.join(changes)}."
        return [*checks, Check("plan.numerics", "warn", summary)]
    return [*checks, Check("plan.numerics", "ok", "The numerics are those of plain bf16 training.")]


def _check_speed(best: Option, request: Request, model: Model) -> Check:
    rates, time = request.device.rates, best.speed
    summary = (
        f"About {best.tokens_per_second:,.0f} tokens/s, at {rates.matmul:.3g} TFLOPS and "
        f"{rates.host:.3g} GB/s from the host."
    )
    if not time.bytes_sent:
        return Check("plan.speed", "ok", summary)
    share = time.wire / time.seconds
    summary += (
        f" Each card sends {gib(time.bytes_sent)} in a step, which at {rates.link:.3g} GB/s takes "
        f"{share:.0%} of it."
    )
    compressed = Option(replace(best.choice, compressed=True), request, model)
    if share < _WIRE_DOMINATES or not compressed.settings.passes.quantized_gradients:
        return Check("plan.speed", "ok", summary)
    advice = (
        f"Compression would give about {compressed.tokens_per_second:,.0f} tokens/s, and change "
        "the numerics a little: set zero_quantized_gradients and zero_quantized_weights to true in "
        "zero_optimization."
    )
    return Check("plan.speed", "warn", summary, advice)


def _nothing_fits(smallest: Option, request: Request, model: Model) -> Check:
    summary = (
        f"Nothing fits in {USABLE_SHARE:.0%} of {count(request.gpus, 'card')} of "
        f"{gib(request.device.memory)}, and {USABLE_HOST_SHARE:.0%} of a host's "
        f"{gib(request.job.host_ram or 0)}. "
        f"The leanest choice needs {gib(smallest.estimate.peak)} and {gib(smallest.host)}."
    )
    ways = list(remedies(request, model))
    advice = f"Any one of these would fit: {'; '.join(ways)}." if ways else _SEVERAL_CHANGES
    return Check("plan.fit", "fail", summary, advice)
