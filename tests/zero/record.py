"""Notes all that a step leaves behind, and compares two such notes."""

import torch

from ds_xpu.runtime.kernels import launch_counts

_MASTERS = (
    "single_partition_of_fp32_groups",
    "fp32_partitioned_groups_flat",
    "fp32_groups_flat_partition",
    "fp32_groups_flat",
)


def masters(engine):
    if hasattr(engine.optimizer, "to_stock_order"):
        engine.optimizer.to_stock_order()
    for name in _MASTERS:
        if hasattr(engine.optimizer, name):
            return getattr(engine.optimizer, name)
    return [master for group in engine.basic_optimizer.param_groups for master in group["params"]]


def weights(engine):
    """Under ZeRO-3, each partition as well as what is kept gathered."""
    params = list(engine.module.parameters())
    return [p.data for p in params] + [p.ds_tensor.data for p in params if hasattr(p, "ds_tensor")]


def snapshot(engine):
    states = [engine.basic_optimizer.state.get(master, {}) for master in masters(engine)]
    norm = engine.get_global_grad_norm()
    tensors = {"masters": masters(engine), "weights": weights(engine)}
    for key in {key for state in states for key in state} - {"step"}:
        tensors[key] = [torch.as_tensor(state[key]) for state in states if state]
    steps = [int(state.get("step", 0)) for state in states]
    return {
        "tensors": {
            name: [each.detach().to("cpu", copy=True) for each in group]
            for name, group in tensors.items()
        },
        "norm": None if norm is None else float(norm),
        "facts": {
            "skipped": engine.skipped_steps,
            "loss scale": engine.optimizer.loss_scale if engine.fp16_enabled() else None,
            # DeepSpeed's Lion counts only on a group's last tensor, and does not use the count.
            "steps": max(steps) if "Lion" in type(engine.basic_optimizer).__name__ else steps,
            "lr": engine.get_lr(),
            "norm's form": str((norm.dtype, norm.device, norm.shape))
            if torch.is_tensor(norm)
            else type(norm).__name__,
        },
    }


def error(ours, theirs):
    """The largest difference, in steps of the dtype at the largest value."""
    assert [(each.dtype, each.shape) for each in ours] == [(t.dtype, t.shape) for t in theirs]
    mine, other = (torch.cat([t.flatten().double() for t in group]) for group in (ours, theirs))
    finite = other.isfinite()
    if not torch.equal(mine.isfinite(), finite):
        return float("inf")
    if torch.equal(mine[finite], other[finite]):
        return 0.0
    step = torch.finfo(theirs[0].dtype).eps if theirs[0].is_floating_point() else 0
    return float((mine - other)[finite].abs().max() / (other[finite].abs().max() * step))


def errors(ours, theirs):
    assert ours["tensors"].keys() == theirs["tensors"].keys()
    return {name: error(ours["tensors"][name], group) for name, group in theirs["tensors"].items()}


def compare(start, steps):
    """Runs `steps`, each a function of the engine, on `start(False)` and then on `start(True)`."""
    stock, expected = start(False), []
    before = launch_counts()
    for step in steps:
        step(stock)
        expected.append(snapshot(stock))
    stock.destroy()
    stock_kernels = launch_counts() - before

    fused, rows = start(True), []
    before = launch_counts()
    for step, theirs in zip(steps, expected, strict=True):
        step(fused)
        ours = snapshot(fused)
        pairs = {key: [ours[key], theirs[key]] for key in ("norm", "facts")}
        rows.append({"errors": errors(ours, theirs), **pairs})
        # A 16-bit weight that rounded the other way would change the next gradients.
        for name, tensors in ("masters", masters(fused)), ("weights", weights(fused)):
            for mine, other in zip(tensors, theirs["tensors"][name], strict=True):
                mine.data.copy_(other)
    fused.destroy()
    return {
        "steps": rows,
        "kernels": launch_counts() - before,
        "stock kernels": stock_kernels,
    }
