"""The ways to hold a frozen base that `jobs/frozen.py` trains on."""

from dataclasses import dataclass, field

BOTH = ("param", "optimizer")
ROOM = 30_000


@dataclass
class Case:
    format: str | None
    section: dict = field(default_factory=dict)
    offloads: tuple = ()
    family: str = "llama"
    fp32_adapters: bool = False
    trains_head: bool = False
    offloads_checkpoints: bool = False
    bitsandbytes: bool = False
    zero: dict = field(default_factory=dict)


INT8, NF4 = {"frozen_base": "int8"}, {"frozen_base": "nf4"}
STAYS, TILES = {"frozen_bytes_on_card": ROOM}, {"mlp_tile_tokens": 10}
# Without the second key, DeepSpeed would round the codes again as it gathers them.
STOCK = {"reduce_scatter": False, "stage3_allgather_sequential": True}
CASES = {
    "bf16, streamed": Case(None, STAYS, BOTH, fp32_adapters=True, trains_head=True),
    "int8 by DeepSpeed's key alone": Case("int8", trains_head=True),
    "int8, streamed": Case("int8", STAYS, ("param",), fp32_adapters=True),
    "nf4": Case("nf4", NF4, fp32_adapters=True),
    "nf4, long": Case("nf4", NF4 | STAYS | TILES, BOTH, offloads_checkpoints=True),
    "experts": Case("int8", INT8, BOTH, family="mixtral"),
    "DeepSpeed's gathering": Case("int8", zero=STOCK),
    "DeepSpeed's gathering, streamed": Case("int8", INT8, ("param",), zero=STOCK),
    "bitsandbytes": Case(None, bitsandbytes=True),
}
