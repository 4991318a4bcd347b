"""AdamW whose two moments take a byte each."""

import copy
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ds_xpu.ops.optimizers import block_moments
from ds_xpu.optim.adamw import AdamW
from ds_xpu.optim.moments import TORCH_NAMES, EightBitMoments, State

_CODED_NAMES = (*EightBitMoments.names, "moment_format")


class AdamW8bit(AdamW):
    """`ds_xpu.optim.AdamW`, with the same arguments, on block-scaled 8-bit moments."""

    _moments = EightBitMoments()

    def moments(self, param: Tensor) -> tuple[Tensor, Tensor]:
        """`exp_avg` and `exp_avg_sq` as new fp32 tensors in the parameter's shape."""
        return self._decoded(param, param.device)

    def set_moments(self, param: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> None:
        """Rounds to the nearest codes. What `moments` returned is kept exactly."""
        given = {"step": 0, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        self._check_saved_state(given, param)
        self.state[param] = self._moments.fitted(param, given | self._uncoded(param))

    def adamw_state_dict(self) -> dict[str, Any]:
        """The state as torch's AdamW loads it. The moments are fp32 and on the host."""
        state_dict = self.state_dict()
        for key, param in self._by_key(state_dict).items():
            if state_dict["state"].get(key):
                moments = zip(TORCH_NAMES, self._decoded(param, torch.device("cpu")), strict=True)
                state_dict["state"][key] = copy.deepcopy(self._uncoded(param)) | dict(moments)
        return state_dict

    def _restore(self, state_dict: dict[str, Any]) -> None:
        """torch's loader would cast the codes to the parameter's type, so they go around it."""
        params, saved = self._by_key(state_dict), state_dict["state"]
        coded = {
            params[key]: self._moments.fitted(params[key], state)
            for key, state in saved.items()
            if state and key in params
        }
        super()._restore(state_dict | {"state": {key: _rest(saved[key]) for key in saved}})
        for param, state in coded.items():
            self.state[param].update({name: copy.deepcopy(state[name]) for name in _CODED_NAMES})

    def _check_saved_state(self, state: State, param: Tensor) -> None:
        if "moment_codes" not in state or "exp_avg" in state:
            return super()._check_saved_state(state, param)
        if (version := state.get("moment_format")) != EightBitMoments.FORMAT:
            raise ValueError(
                f"These 8-bit moments are in format {version}, and this ds_xpu reads format "
                f"{EightBitMoments.FORMAT}. Upgrade ds_xpu."
            )
        codes, scales = (state[name] for name in EightBitMoments.names)
        if (codes.dtype, scales.dtype) != (torch.int16, torch.int32):
            raise ValueError(f"The saved 8-bit moments have been cast to {codes.dtype}.")
        if not len(codes) == len(scales) == block_moments.block_count(param):
            raise ValueError(
                f"The saved moments have {len(codes)} blocks, and their parameter needs "
                f"{block_moments.block_count(param)}. The state belongs to another model or "
                "parameter order."
            )

    def _decoded(self, param: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        state = self._moments.fitted(param, self.state.get(param, {}))
        codes, scales = (state[name].to(device) for name in EightBitMoments.names)
        exp_avg, exp_avg_sq = block_moments.decode(codes, scales, param.numel())
        return exp_avg.view(param.shape), exp_avg_sq.view(param.shape)

    def _uncoded(self, param: Tensor) -> State:
        return _rest(self.state.get(param, {}))

    def _by_key(self, state_dict: dict[str, Any]) -> dict[Any, Tensor]:
        keys, params = (
            chain.from_iterable(group["params"] for group in groups)
            for groups in (state_dict["param_groups"], self.param_groups)
        )
        return dict(zip(keys, params, strict=False))


def _rest(state: State) -> State:
    """All but the moments, in either form."""
    return {name: state[name] for name in state if name not in (*_CODED_NAMES, *TORCH_NAMES)}
