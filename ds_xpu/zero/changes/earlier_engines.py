"""A second `deepspeed.initialize` of one model, as by a second Trainer or a rerun cell.

The earlier engine's hooks are still on the model, and would take its gradients and weights.
"""

from typing import Any
from weakref import WeakKeyDictionary

from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from torch import Tensor

from ds_xpu.zero.gathering.by_block import ByBlock
from ds_xpu.zero.wrappers.wrapper import Wrapper

# The ids of the parameters that each engine trains.
_engines: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()


def take_over(engine: Any) -> list[Tensor]:
    """Retires each engine that trains any of this one's parameters, or only gathers its model.

    Returns the parameters that the script gave the optimizer, frozen ones too.
    """
    given = [param for group in engine.basic_optimizer.param_groups for param in group["params"]]
    ours = {id(param) for param in given if param.requires_grad}
    for earlier, theirs in list(_engines.items()):
        wrapper = earlier.optimizer
        if isinstance(wrapper, Wrapper) and wrapper.optimizer is engine.basic_optimizer:
            raise ValueError(
                "An earlier deepspeed.initialize has replaced this optimizer's parameters with its "
                "own copies, so the model would not be trained. Make a new optimizer."
            )
        only_gathers = not theirs and earlier.module is engine.module
        if ours & theirs or only_gathers:
            del _engines[earlier]
            if not getattr(earlier, "_destroyed", False):
                _retire(earlier)
    _engines[engine] = ours
    return given


def share_gathering(engine: Any, gathering: Any) -> bool:
    """Removes the hooks of an engine without an optimizer, if another already gathers its model."""
    for earlier in _engines:
        if earlier.module is engine.module and not getattr(earlier, "_destroyed", False):
            gathering.destroy()
            theirs = getattr(earlier.optimizer, "parameter_offload", None)
            if isinstance(theirs, ByBlock):
                theirs.watch_parameters()
            return True
    _engines[engine] = set()
    return False


def _retire(engine: Any) -> None:
    wrapper = engine.optimizer
    if isinstance(wrapper, Wrapper):
        wrapper.discard_gradients()
        wrapper.is_retired = True
    if engine.zero_optimization_partition_weights():
        if not isinstance(wrapper, DeepSpeedZeRoOffload):
            wrapper.checkpoint_event_prologue()
        engine.empty_partition_cache()
    engine.destroy()
    engine.destroy = lambda: None  # a second time would undo the later engine's work
