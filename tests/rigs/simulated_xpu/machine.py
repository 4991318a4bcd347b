"""The simulated machine's description, which child processes read from their environment."""

import json
import os
from typing import NamedTuple

VARIABLE = "SIMULATED_XPU"


class Machine(NamedTuple):
    devices: int
    fp64: bool
    memory: int
    library: str

    @classmethod
    def from_environment(cls):
        return cls(**json.loads(os.environ[VARIABLE]))

    def to_json(self):
        return json.dumps(self._asdict())

    def visible_devices(self):
        """The cards that ZE_AFFINITY_MASK leaves, by the driver's rules for cards of one tile.

        Deliberately not the product's own parser, which this has to check.
        """
        mask = os.environ.get("ZE_AFFINITY_MASK", "")
        if not mask:
            return list(range(self.devices))
        names_tiles = os.environ.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE"
        entries = (entry.partition(".") for entry in mask.split(","))
        named = {int(card) for card, dot, _ in entries if names_tiles or not dot}
        return [card for card in range(self.devices) if card in named]
