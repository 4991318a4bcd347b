from tests.training.fused.runs import ranks  # noqa: F401
