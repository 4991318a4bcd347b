"""Hypothesis strategies for a model, a config and a history, as plain data."""

from hypothesis import strategies as st


def _one_of(*values):
    return st.sampled_from(values)


MODELS = st.fixed_dictionaries(
    {
        "width": _one_of(7, 16, 45),
        "layers": st.integers(1, 3),
        **dict.fromkeys(("tied", "frozen", "unused", "sometimes", "twice"), st.booleans()),
        "adapter": st.booleans(),  # in fp32, where the job lets types mix
        "checkpoints": _one_of(None, "non-reentrant", "reentrant"),
        "groups": _one_of("one", "two", "an empty one first", "a frozen one first"),
    }
)
CONFIGS = st.fixed_dictionaries(
    {
        "stage": _one_of(2, 3, 1, 0),
        "precision": _one_of("bf16", "fp32", "fp16", "bf16 masters", "bf16 with fp32 sums"),
        "accumulation": st.integers(1, 3),
        "clipping": _one_of(0.0, 0.5),
        "bucket": _one_of(100_000, 900, 40),
        "persistence": _one_of(0, 50, 100_000),
        "reuse distance": _one_of(0, 3000, 10**9),
        "overlap": st.booleans(),
        "optimizer": _one_of("AdamW", "Adam", "torch's", "ours", "AdamW8bit", "SGD"),
        "offload": _one_of(None, None, "optimizer", "parameters"),
    }
).filter(lambda config: not is_refused(config))


def is_refused(config):
    """By DeepSpeed or by us, with an error that other tests check."""
    stage, precision, optimizer = map(config.get, ("stage", "precision", "optimizer"))
    if stage == 0:
        return bool(config["offload"]) or precision in ("bf16 masters", "bf16 with fp32 sums")
    if config["offload"] == "parameters" and stage < 3:
        return True
    return precision == "bf16 masters" and optimizer == "SGD"


def histories(with_universal):
    """Converting a checkpoint starts processes, which is too slow for every run."""
    ways_to_load = ["whole", "weights only", "module only", "into the running engine"]
    events = st.one_of(
        st.tuples(_one_of("step", "nan", "evaluate", "look")),
        st.tuples(st.just("lr"), _one_of(0.1, 0.5)),
        st.tuples(
            _one_of("failed backward", "abandoned batch"),
            st.integers(0, 2),  # the micro batch
            _one_of("engine", "optimizer"),  # whose zero_grad the script calls
        ),
        st.tuples(st.just("edit"), _one_of("load_state_dict", "data", "safe_set")),
        st.tuples(st.just("reload"), _one_of(*ways_to_load, *["universal"] * with_universal)),
    )
    return st.lists(events, min_size=1, max_size=5)
