from tests.zero.runs import ranks  # noqa: F401
