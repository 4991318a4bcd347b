import os

import pytest

from ds_xpu.cluster.collectives import BACKEND, choose_backend, transport_variables
from ds_xpu.cluster.placement import Placement

ONE_NODE = Placement("torch", 1, 3, 1, 3)
EVERY_CPU = range(os.cpu_count())


@pytest.mark.parametrize(
    ("asked", "has_xccl", "backend"),
    [("", True, "xccl"), ("", False, "ccl"), (" CCL ", True, "ccl")],
)
def test_ccl_serves_only_when_asked_for_or_needed(environ, asked, has_xccl, backend):
    environ[BACKEND] = asked
    assert choose_backend(has_xccl=has_xccl, has_ccl=True) == backend


@pytest.mark.parametrize(
    ("asked", "has_xccl", "has_ccl", "cause"),
    [
        ("ccl", True, False, "needs the oneccl_bind_pt"),
        ("xccl", False, True, "no xccl"),
        ("", False, False, "no xccl"),
        ("nccl", True, True, "neither"),
    ],
)
def test_a_missing_backend_is_never_swapped_for_another(environ, asked, has_xccl, has_ccl, cause):
    environ[BACKEND] = asked
    with pytest.raises((RuntimeError, ValueError), match=cause):
        choose_backend(has_xccl=has_xccl, has_ccl=has_ccl)


def test_loopback_is_only_for_one_node():
    assert transport_variables(ONE_NODE, {}, EVERY_CPU)["CCL_KVS_IFACE"] == "lo"
    assert "lo" not in transport_variables(Placement("torch", 1, 6, 1, 3), {}, EVERY_CPU).values()


def test_a_site_that_runs_oneccl_over_mpi_keeps_that_transport():
    site = {"CCL_PROCESS_LAUNCHER": "pmix"}
    assert "CCL_ATL_TRANSPORT" not in transport_variables(ONE_NODE, site, EVERY_CPU)


def test_a_sites_own_oneccl_is_not_given_the_wheels_providers(oneccl, monkeypatch):
    monkeypatch.syspath_prepend(oneccl[1])
    assert "FI_PROVIDER_PATH" in transport_variables(ONE_NODE, {}, EVERY_CPU)
    assert "FI_PROVIDER_PATH" not in transport_variables(ONE_NODE, {"CCL_ROOT": "/x"}, EVERY_CPU)


def test_oneccls_threads_stay_inside_a_restricted_cpu_set(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    assert transport_variables(ONE_NODE, {}, {8, 9})["CCL_WORKER_AFFINITY"] == "9,8,9"
    assert "CCL_WORKER_AFFINITY" not in transport_variables(ONE_NODE, {}, range(64))
