"""A BERT classifier on every XPU from one process: `python data_parallel_bert.py`."""

import argparse

from corpus import word_order_samples
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import ds_xpu

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
parser.add_argument("--samples", type=int, default=896, help="how many to train on")
options = parser.parse_args()

samples = word_order_samples(AutoTokenizer.from_pretrained(options.model))[: options.samples]
model = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=2)
model = ds_xpu.DataParallel(model.to("xpu")).train()
optimizer = ds_xpu.optim.AdamW(model.parameters(), lr=5e-5)

for step, batch in enumerate(DataLoader(samples, batch_size=16), start=1):
    loss = model(**batch).loss.mean()  # each device returns its own
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} on devices {model.device_ids}: loss {loss.item():.3f}")
