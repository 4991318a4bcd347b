"""Ways to ask for CUDA, without the switch."""

import io

import torch

from tests.rigs.worker import report

saved = io.BytesIO()
torch.save(torch.ones(1), saved)
store = torch.distributed.HashStore()
errors = []
for ask in (
    lambda: torch.ones(1).cuda(),
    lambda: torch.ones(1, device="cuda"),
    lambda: torch.nn.Linear(1, 1).to("cuda:0"),
    lambda: torch.cuda.set_device(0),
    torch.cuda.synchronize,
    torch.cuda.Event,
    lambda: torch.load(io.BytesIO(saved.getvalue()), map_location="cuda"),
    lambda: torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1),
):
    try:
        errors.append(repr(ask()))
    except Exception as error:
        errors.append(str(error))
try:  # as if from PEFT, for which the switch maps nothing
    exec("torch.cuda.current_device()", {"torch": torch, "__name__": "peft.tuners"})
except AssertionError as error:
    library = str(error)
report(
    {
        "errors": errors,
        "library": library,
        "seen": [torch.cuda.is_available(), torch.device("cuda").type],
    }
)
