"""FusedAdam's step where there is nothing to sort: no new state, and one dtype in each group."""

from functools import partial
from itertools import compress
from operator import attrgetter, itemgetter
from typing import Any

from ds_xpu.op_builder.fused_adam import multi_tensor_adam
from ds_xpu.ops import adam
from ds_xpu.ops.factors import adam_factors
from ds_xpu.ops.library import is_traced, never_compiled, off_dispatcher
from ds_xpu.ops.rows import Lists, update_rows

_GRAD, _DTYPE = attrgetter("grad"), attrgetter("dtype")
_MOMENTS = itemgetter("exp_avg"), itemgetter("exp_avg_sq")


@never_compiled
def took_usual_step(optimizer: Any) -> bool:
    """If not, nothing has changed."""
    if optimizer.multi_tensor_adam is not multi_tensor_adam:
        return False
    groups = [group for group in optimizer.param_groups if group["params"]]
    gathered = [_lists(group, optimizer.state) for group in groups]
    if not all(gathered):
        return False
    for group, lists in zip(groups, gathered, strict=True):
        adam_step(optimizer, group, lists)
    return True


def _lists(group: dict[str, Any], state: dict[Any, Any]) -> Lists:
    """The op's lists, or none if the group needs DeepSpeed's own loop."""
    grads = list(map(_GRAD, group["params"]))
    live = [grad is not None for grad in grads]
    params = list(compress(group["params"], live))
    if len(set(map(_DTYPE, params))) != 1 or "step" not in group or is_traced(params[0]):
        return []
    states: list[Any] = list(map(state.get, params))
    if not all(states):
        return []
    return [params, list(compress(grads, live)), *(list(map(each, states)) for each in _MOMENTS)]


@off_dispatcher
def adam_step(optimizer: Any, group: dict[str, Any], lists: Lists) -> None:
    # DeepSpeed counts a group's steps in the state of its last parameter.
    counted = optimizer.state[lists[0][-1]]
    factors = adam_factors(
        group["lr"],
        group["betas"],
        group["eps"],
        int(counted["step"]) + 1,
        group["weight_decay"],
        bool(optimizer.adam_w_mode),
        bool(group["bias_correction"]),
    )
    update = partial(adam.update, factors=factors, seeds=None)
    # DeepSpeed's own step is hidden from autograd, and a script may rely on that.
    update_rows(adam.COLUMNS, lists, update, tell_autograd=False)
    counted["step"] += 1
