"""`torch.compile` reads attributes for the user's code, which must get the same answers there."""

from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.exc import unimplemented
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._dynamo.variables.base import VariableTracker

from ds_xpu.integrations.cuda.callers import is_users
from ds_xpu.integrations.cuda.namespace import STAND_INS

_OF_TENSORS = {"is_cuda": "is_xpu", "cuda": "xpu"}


def install() -> None:
    translator: Any = symbolic_convert.InstructionTranslatorBase
    stock = translator._load_attr

    def load_attribute(self: Any, name: str) -> None:
        is_mapped = name == "type" or name in _OF_TENSORS or name in STAND_INS
        if not (is_mapped and is_users(self.f_globals)):
            return stock(self, name)
        owner = self.stack[-1].realize()
        value = vars(owner).get("value")
        if isinstance(owner, TensorVariable):
            return stock(self, _OF_TENSORS.get(name, name))
        if isinstance(value, torch.device) and name == "type" and value.type == "xpu":
            self.stack[-1] = ConstantVariable.create("cuda")
            return None
        if value is torch.cuda and name in STAND_INS:
            if STAND_INS[name] is not getattr(torch.xpu, name, None):
                reason = "ds_xpu answers this outside the graph."
                unimplemented(
                    gb_type="Mapped CUDA call", context=name, explanation=reason, hints=[]
                )
            source = self.import_source(torch.xpu.__name__)
            self.stack[-1] = VariableTracker.build(self, torch.xpu, source)
        return stock(self, name)

    translator._load_attr = load_attribute
