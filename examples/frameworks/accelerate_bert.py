"""A BERT classifier in a bare Accelerate loop, on every XPU.

python accelerate_bert.py
accelerate launch --use_deepspeed --zero_stage 2 accelerate_bert.py
"""

import argparse

import torch
from accelerate import Accelerator
from corpus import word_order_samples
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import ds_xpu

ds_xpu.use_all_devices()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
parser.add_argument("--samples", type=int, default=896, help="how many to train on")
parser.add_argument("--local_rank", type=int, help="passed by the deepspeed launcher")
options = parser.parse_args()

accelerator = Accelerator(mixed_precision="bf16")
samples = word_order_samples(AutoTokenizer.from_pretrained(options.model))
model = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=2)
model, optimizer, train_batches, test_batches = accelerator.prepare(
    model,
    ds_xpu.optim.AdamW(model.parameters(), lr=5e-5),
    DataLoader(samples[128:][: options.samples], batch_size=8, shuffle=True),
    DataLoader(samples[:128], batch_size=8),
)

model.train()
for batch in train_batches:
    accelerator.backward(model(**batch).loss)
    optimizer.step()
    optimizer.zero_grad()

model.eval()
with torch.no_grad():
    hits = [
        accelerator.gather_for_metrics(model(**batch).logits.argmax(-1) == batch["labels"])
        for batch in test_batches
    ]
accuracy = torch.cat(hits).float().mean().item()
accelerator.print(f"accuracy {accuracy:.2f} with {accelerator.num_processes} process(es)")
accelerator.end_training()
