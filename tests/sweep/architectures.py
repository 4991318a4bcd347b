"""Transformers' architectures, each with the head that it is pretrained with."""

import inspect
from functools import partial

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.sweep.shrinking import VOCABULARY, tiny
from tests.sweep.subject import NotTiny, Subject

HEADS = (
    *("PRETRAINING", "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM"),
    *("MASKED_LM", "CAUSAL_LM", "MASKED_IMAGE_MODELING", "IMAGE_CLASSIFICATION", "CTC"),
    *("OBJECT_DETECTION", "SEMANTIC_SEGMENTATION", "DEPTH_ESTIMATION", "AUDIO_CLASSIFICATION"),
)
MOST_PARAMETERS, MOST_TENSORS = 3_000_000, 500
BATCH, TOKENS = 2, 8


def classes():
    """By the model's type, the names of its classes: with a head first, and then without."""
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS]
    found = {}
    for table in [*tables, modeling_auto.MODEL_MAPPING_NAMES]:
        for kind, names in table.items():
            name = names if isinstance(names, str) else names[0]
            found[kind] = list(dict.fromkeys([*found.get(kind, ()), name]))
    return dict(sorted(found.items()))


def subjects():
    return {kind: partial(subject, kind) for kind in classes()}


def subject(kind):
    errors = []
    for name in classes()[kind]:
        for gently in (False, True):
            try:
                return _first_that_trains(_build(getattr(transformers, name), kind, gently))
            except Exception as error:  # each architecture objects in its own way
                errors.append(f"{type(error).__name__}: {error}"[:200])
    raise NotTiny(errors[0])


def _build(model_class, kind, gently):
    config = tiny(transformers.CONFIG_MAPPING[kind](), gently)
    with torch.device("meta"):
        sizes = [param.numel() for param in model_class(config).parameters()]
    if sum(sizes) > MOST_PARAMETERS or len(sizes) > MOST_TENSORS:
        raise NotTiny(f"{sum(sizes)} parameters in {len(sizes)} tensors")
    torch.manual_seed(0)
    model = model_class(config).float()
    for param in model.parameters():  # a zero would hide the gradients of all that lies before it
        if param.is_floating_point() and not param.any():
            param.data.normal_(std=0.02)
    return model


def _first_that_trains(model):
    """The richest inputs that the model takes."""
    takes = inspect.signature(model.forward).parameters
    has_both = {"input_ids", "pixel_values"} <= takes.keys()
    marks = [16, 4, 1] if has_both and getattr(model.config, "image_token_id", None) else []
    choices = [{"image_tokens": count} for count in marks] + [{}, {"text_alone": True}]
    errors = []
    for choice in choices:
        for labels in (True, False) if "labels" in takes else (False,):
            found = Subject(model, partial(_inputs, model, takes, labels, **choice))
            try:
                found.check_trains()
            except Exception as error:
                errors.append(error)
                continue
            return found.with_checkpoints(lambda model: model.gradient_checkpointing_enable())
    raise errors[0]


def _inputs(model, takes, labels, image_tokens=0, text_alone=False):
    config = model.config
    ids = torch.randint(3, VOCABULARY // 2, (BATCH, TOKENS + image_tokens))
    if image_tokens:
        ids[:, 1 : 1 + image_tokens] = config.image_token_id
    offered = {"input_ids": ids, "decoder_input_ids": ids[:, -4:].clone()}
    if labels:
        offered["labels"] = offered[
            "decoder_input_ids" if config.is_encoder_decoder else "input_ids"
        ]
    if not text_alone:
        offered |= _images_and_sounds(config, takes)
    if not text_alone and "input_ids" in takes and model.main_input_name != "input_ids":
        offered["attention_mask"] = torch.ones_like(ids)
    if model.main_input_name == "input_ids" and (text_alone or "pixel_values" not in takes):
        offered["attention_mask"] = torch.ones_like(ids)
        offered["attention_mask"][0, -1] = 0
    return {name: value for name, value in offered.items() if name in takes}


def _images_and_sounds(config, takes):
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None) or 64
    shape = [size] * 2 if isinstance(size, int) else list(size)
    frames = [vision.num_frames] if getattr(vision, "num_frames", None) else []
    channels = getattr(vision, "num_channels", 3)
    found = {}
    if "pixel_values" in takes:
        found["pixel_values"] = torch.randn(BATCH, *frames, channels, *shape)
    if (
        "input_values" in takes
        and hasattr(config, "max_length")
        and hasattr(config, "num_mel_bins")
    ):
        found["input_values"] = torch.randn(BATCH, config.max_length, config.num_mel_bins)
    elif "input_values" in takes:
        found["input_values"] = torch.randn(BATCH, 4000)
    if "input_features" in takes and hasattr(config, "max_source_positions"):
        mels = getattr(config, "num_mel_bins", None)
        length = 2 * config.max_source_positions
        found["input_features"] = torch.randn(BATCH, *([mels, length] if mels else [32, 80]))
    elif "input_features" in takes and "input_ids" not in takes:
        encoder = getattr(config, "encoder_config", config)
        names = ("num_mel_bins", "feature_projection_input_dim", "input_dim")
        width = next((getattr(encoder, name) for name in names if hasattr(encoder, name)), 80)
        found["input_features"] = torch.randn(BATCH, 64, width)
    return found
