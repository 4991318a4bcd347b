"""What Lightning chooses in a script that never names ds_xpu."""

import lightning

from tests.rigs.worker import report

found = {}
for name in ("auto", "gpu"):
    trainer = lightning.Trainer(accelerator=name, logger=False)
    fabric = lightning.Fabric(accelerator=name, devices=1)
    found[name] = [*map(str, trainer.strategy.parallel_devices), str(fabric.device)]
report(found | {"cpu": str(lightning.Fabric(accelerator="cpu").device)})
