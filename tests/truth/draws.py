"""Hypothesis strategies for a model, a config and a history, as plain data."""

from hypothesis import strategies as st


def _one_of(*values):
    return st.sampled_from(values)


GRAPHS = (
    *("layer drop", "views", "own weights", "side loss", "stash", "embedding"),
    *("autograd.grad", "torch.func"),  # inside the forward pass
)
MODELS = st.fixed_dictionaries(
    {
        "width": _one_of(7, 16, 45),
        "layers": st.integers(1, 3),
        **dict.fromkeys(("tied", "frozen", "unused", "sometimes", "twice"), st.booleans()),
        "adapter": st.booleans(),  # in fp32, where the job lets types mix
        "one_rank": st.booleans(),  # a layer that the other ranks skip
        "graph": st.lists(_one_of(*GRAPHS), max_size=4, unique=True),
        "checkpoints": _one_of(None, "non-reentrant", "reentrant", "offloaded"),
        "groups": _one_of("one", "two", "an empty one first", "a frozen one first"),
    }
).filter(lambda model: model["checkpoints"] != "reentrant" or "side loss" not in model["graph"])
CONFIGS = st.fixed_dictionaries(
    {
        "stage": _one_of(3, 2, 3, 1, 0),
        "precision": _one_of("bf16", "fp32", "fp16", "bf16 masters", "bf16 with fp32 sums"),
        "accumulation": st.integers(1, 3),
        "clipping": _one_of(0.0, 0.5),
        "bucket": _one_of(100_000, 900, 40),
        "persistence": _one_of(0, 50, 100_000),
        "reuse distance": _one_of(0, 3000, 10**9),
        "prefetch": _one_of(10**7, 100, 0),
        "most live": _one_of(10**9, 1000),
        "sub-group": _one_of(10**9, 500),
        "zero.Init": st.booleans(),
        "overlap": st.booleans(),
        "optimizer": _one_of("AdamW", "Adam", "torch's", "ours", "AdamW8bit", "SGD"),
        "offload": _one_of(None, None, None, "optimizer", "both", "parameters"),
        "compression": _one_of(None, None, None, "gradients", "weights", "both"),
        "frozen": _one_of(None, None, "int8", "nf4"),  # where a partition's size allows
    }
).filter(lambda config: not is_refused(config))
# For a test that wants one example, and not a draw.
PLAIN_MODEL = {
    **dict.fromkeys(
        ("tied", "frozen", "unused", "sometimes", "twice", "adapter", "one_rank"), False
    ),
    **{"width": 45, "layers": 2, "graph": [], "checkpoints": None, "groups": "one"},
}
PLAIN_CONFIG = {
    **{"precision": "bf16", "accumulation": 2, "clipping": 0.5, "bucket": 900, "overlap": True},
    **{"persistence": 0, "reuse distance": 0, "prefetch": 10**7, "most live": 10**9},
    **{"sub-group": 10**9, "zero.Init": False, "optimizer": "AdamW"},
    **{"offload": None, "compression": None, "frozen": None},
}


def is_refused(config):
    """By DeepSpeed or by us, with an error that other tests check."""
    stage, precision, optimizer = map(config.get, ("stage", "precision", "optimizer"))
    if config["compression"] and not has_our_collectives(config):
        return True  # DeepSpeed's own ZeRO++ has its own tests
    if config["frozen"] and not (stage == 3 and has_our_collectives(config)):
        return True
    if stage == 0:
        return bool(config["offload"]) or precision in ("bf16 masters", "bf16 with fp32 sums")
    if config["offload"] in ("both", "parameters") and stage < 3:
        return True
    return precision == "bf16 masters" and optimizer == "SGD"


def has_our_collectives(config):
    stage, is_fused = config["stage"], config["optimizer"] != "SGD"
    if not config.get("zero", {}).get("reduce_scatter", True):
        return False
    if stage == 3:
        return is_fused or not config["offload"]
    has_whole_sums = stage == 1 and "sums" in config["precision"] and not config["offload"]
    return bool(stage) and is_fused and not has_whole_sums


def histories(with_universal):
    """Converting a checkpoint starts processes, which is too slow for every run."""
    ways_to_load = ["whole", "weights only", "module only", "into the running engine"]
    backwards = ("two forwards", "loss.backward", "two forwards, loss.backward", "engine.module")
    events = st.one_of(
        st.tuples(_one_of("step", "nan", "evaluate", "look", "sum the loss")),
        st.tuples(st.just("step"), _one_of(*backwards, "two backwards", "own boundaries")),
        st.tuples(_one_of("input gradient", "critic", "second engine", "rollback")),
        st.tuples(_one_of("freeze", "keep a weight", "generate gathered")),
        st.tuples(st.just("lr"), _one_of(0.1, 0.5)),
        st.tuples(
            _one_of("failed backward", "abandoned batch"),
            st.integers(0, 2),  # the micro batch
            _one_of("engine", "optimizer"),  # whose zero_grad the script calls
        ),
        st.tuples(st.just("edit"), _one_of("load_state_dict", "data", "safe_set", "row", "clamp")),
        st.tuples(st.just("edit gradient"), _one_of("safe_set", "vectorized")),
        st.tuples(st.just("on one rank"), _one_of("hook", "state_dict", "evaluate")),
        st.tuples(st.just("reload"), _one_of(*ways_to_load, *["universal"] * with_universal)),
    )
    return st.lists(events, min_size=1, max_size=6)
