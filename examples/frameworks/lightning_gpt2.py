"""Lightning on XPUs.

python lightning_gpt2.py --devices 1 --precision bf16-true
python lightning_gpt2.py --strategy deepspeed_stage_2
"""

import argparse

import lightning
import torch
from corpus import token_blocks
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import ds_xpu.lightning


class LanguageModel(lightning.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        [tokens] = batch
        loss = self.model(tokens, labels=tokens).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return ds_xpu.optim.AdamW(self.parameters(), lr=5e-5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--precision", default="bf16-mixed")
    options = parser.parse_args()

    trainer = lightning.Trainer(
        accelerator="xpu",
        devices=options.devices,
        strategy=options.strategy,
        precision=options.precision,
        max_steps=options.steps,
        logger=False,
        enable_checkpointing=False,
    )
    blocks = token_blocks(AutoTokenizer.from_pretrained(options.model))
    trainer.fit(LanguageModel(options.model), DataLoader(TensorDataset(blocks), batch_size=2))
