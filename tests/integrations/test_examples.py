"""Each example in examples/frameworks, on a tiny random model in place of the download."""

import re
import runpy
from collections import Counter

import pytest

from tests.rigs.launch import launch
from tests.rigs.tools import REPO

EXAMPLES = REPO / "examples" / "frameworks"
OFFLINE = {"HF_HUB_OFFLINE": "1"}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "is", "of", "to", ".", ","]
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(words)})
    size = len(words)
    gpt2 = transformers.GPT2Config(vocab_size=size, n_embd=16, n_layer=1, n_head=2)
    bert = transformers.DistilBertConfig(vocab_size=size, dim=16, n_layers=1, n_heads=2)
    folder = tmp_path_factory.mktemp("models")
    for name, config in {"gpt2": gpt2, "bert": bert}.items():
        transformers.AutoModel.from_config(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


def output_of(example, model, *arguments):
    """Plain `python`, on a machine with two XPUs."""
    options = {"device": "xpu", "launcher": "python", "env": OFFLINE}
    return launch(EXAMPLES / example, "--model", model, *arguments, **options).output


def test_trainer_restarts_itself_on_both_devices(models):
    config = EXAMPLES / "zero2_auto.json"
    output = output_of("trainer_gpt2.py", models / "gpt2", "--steps=2", "--deepspeed", config)
    assert "rank 0 of 2 trained on xpu:0" in output
    assert "rank 1 of 2 trained on xpu:1" in output


@pytest.fixture
def headless(tmp_path):
    """A classifier that knows the task but whose last layer is zero: at chance until it trains."""
    import torch
    import transformers

    corpus = runpy.run_path(EXAMPLES / "corpus.py")
    counts = Counter(re.findall(r"\w+|\S", " ".join(corpus["paragraphs"]()).lower()))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict(counts.most_common(500))]
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(words)})
    batch = torch.utils.data.default_collate(corpus["word_order_samples"](tokenizer)[:256])

    torch.manual_seed(0)
    shape = {"dim": 32, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}
    no_dropout = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
    config = transformers.DistilBertConfig(vocab_size=len(words), **shape, **no_dropout)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(60):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    for parameter in model.classifier.parameters():
        torch.nn.init.zeros_(parameter)
    assert (model(**batch).logits.argmax(-1) == batch["labels"])[:128].float().mean() < 0.6
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    return tmp_path


def test_accelerate_restarts_itself_on_both_devices_and_learns(headless):
    output = output_of("accelerate_bert.py", headless, "--samples=128")
    (accuracy,) = re.findall(r"accuracy (\S+) with 2 process", output)
    assert float(accuracy) >= 0.9


def test_lightning_starts_its_own_ranks(models):
    output = output_of("lightning_gpt2.py", models / "gpt2", "--steps=2")
    assert "Rank 0 runs on xpu:0" in output
    assert "Rank 1 runs on xpu:1" in output


def test_data_parallel(models):
    output = output_of("data_parallel_bert.py", models / "bert", "--samples=32")
    assert re.search(r"step 2 on devices \[0, 1\]: loss 0\.\d", output)


def test_bf16_comparison(models, tmp_path):
    plot = tmp_path / "plot.png"
    output = output_of("bf16_adamw.py", models / "gpt2", "--steps=25", "--plot", plot)
    fp32, _, ours = map(float, re.findall(r"evaluated in fp32: (\S+)", output))
    assert ours == pytest.approx(fp32, rel=0.01)
    assert plot.read_bytes().startswith(b"\x89PNG")
