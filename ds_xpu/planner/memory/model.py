"""A Hugging Face model without its weights, from its config.json alone."""

import copy
import json
from pathlib import Path
from typing import Any
from unittest.mock import patch

import huggingface_hub
import torch
import transformers

from ds_xpu.commands.findings import UsageError

_LARGEST_CONFIG = 16 << 20
_MOST_LAYERS = 512
_SMALL_HEADS = 0.01  # of a model, such as a classifier that the traced one lacks
_NF4_BITS = 4.13  # with scales that are quantized too
_BITS_OF_SCALES = 0.25


def load_config(source: str) -> tuple[Any, float | None]:
    """From a file, a folder or a name on the Hub, with its weights' bits if it is quantized."""
    path = _find(source)
    try:
        with open(path, "rb") as stream:
            content = stream.read(_LARGEST_CONFIG + 1)
        if len(content) > _LARGEST_CONFIG:
            raise ValueError("it is over 16 MiB")
        settings = json.loads(content, object_hook=_without_code)
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path} as a model's config.json: {error}") from None

    kind = settings.get("model_type") if isinstance(settings, dict) else None
    if not isinstance(kind, str):
        raise UsageError(f"{path} has no model_type, so it is not a model's config.json")
    if kind not in transformers.CONFIG_MAPPING:
        raise UsageError(
            f"Transformers {transformers.__version__} has no model of type {kind!r}, and remote "
            "code is never run. Upgrade Transformers, or use `config --params`"
        )
    bits = _stored_bits(settings.pop("quantization_config", None), path)
    try:
        with _offline():
            config = transformers.CONFIG_MAPPING[kind].from_dict(settings)
    except Exception as error:  # each family checks its values in its own way
        raise UsageError(f"Transformers refuses {path}: {' '.join(str(error).split())}") from None
    if getattr(config.get_text_config(), "num_hidden_layers", 0) > _MOST_LAYERS:
        raise UsageError(f"{path} has more layers than the limit of {_MOST_LAYERS}")
    return config, bits


def _stored_bits(quantization: Any, path: Path) -> float | None:
    if not quantization:
        return None
    facts = quantization if isinstance(quantization, dict) else {}
    if facts.get("load_in_4bit"):
        return _NF4_BITS if facts.get("bnb_4bit_use_double_quant") else 4.5
    method = facts.get("quant_method")
    bits = (
        8
        if facts.get("load_in_8bit")
        else {"fp8": 8, "mxfp4": 4}.get(str(method), facts.get("bits"))
    )
    if not isinstance(bits, int) or not 0 < bits <= 8:
        raise UsageError(
            f"cannot tell the bits of {path}'s {method} weights: plan its unquantized model"
        )
    return bits + _BITS_OF_SCALES


def build(config: Any, dtype: torch.dtype) -> Any:
    with torch.device("meta"), _offline():
        model = _auto_class(config).from_config(config, dtype=dtype, trust_remote_code=False)
        _check_whole(model, copy.deepcopy(config))
    return model.train()


def _offline() -> Any:
    """Some families would fetch more than the config."""
    return patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def _check_whole(model: Any, config: Any) -> None:
    """A family's language model may be only a part of it, such as Whisper's decoder."""
    named: list[Any] = [getattr(transformers, name, None) for name in config.architectures or ()]
    bases = transformers.MODEL_MAPPING.get(type(config), ())
    for other in [*named, *(bases if isinstance(bases, tuple | list) else [bases])]:
        is_a_model = isinstance(other, type) and issubclass(other, transformers.PreTrainedModel)
        if not is_a_model or any(type(each) is other for each in model.modules()):
            continue
        theirs = other(config).named_parameters()
        whole = sum(each.numel() for name, each in theirs if "pooler" not in name)
        if whole > (1 + _SMALL_HEADS) * model.num_parameters():
            raise UsageError(
                f"only {model.num_parameters():,} of this {config.model_type} model's {whole:,} "
                "parameters are in a language model, and only those are traced. "
                "Use `config --params`"
            )


def _find(source: str) -> Path:
    path = Path(source).expanduser()
    if path.exists() or source.startswith((".", "/", "~")) or source.endswith(".json"):
        return path / transformers.CONFIG_NAME if path.is_dir() else path
    try:
        return Path(huggingface_hub.hf_hub_download(source, transformers.CONFIG_NAME))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UsageError(
            f"{source} is no file or folder, and Hugging Face gave no config.json for it "
            f"({type(error).__name__}: {reason}). A gated model needs `hf auth login`"
        ) from None


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in settings.items()
        if key != "auto_map" and "_implementation" not in key
    }


def _auto_class(config: Any) -> Any:
    kind = type(config)
    if config.is_encoder_decoder and kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    is_decoder = getattr(config, "is_decoder", False)
    if not is_decoder and kind in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return transformers.AutoModelForMaskedLM
    if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    raise UsageError(
        f"{config.model_type} is not a language model, and only those are traced. "
        "Use `config --params`"
    )
