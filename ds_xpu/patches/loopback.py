"""Keeps the store of a one-node job on loopback.

torch's store listens on every interface, whatever address it is given, and lets anyone in. It does
accept a socket that is already bound, but neither `init_process_group` nor torchrun passes one.
"""

import os
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from typing import Any

from ds_xpu import activation
from ds_xpu.launch.rank import current_placement
from ds_xpu.patches import Patch

_LOOPBACK = "127.0.0.1"
_LOCAL_NAMES = (_LOOPBACK, "localhost", "::1")
_REASON = "A one-node job's store, which has no password, listens on every interface."
_SWITCH = "DS_XPU_LOOPBACK_ONLY"
_AGENT = "torch.distributed.elastic.rendezvous"
_HANDLER = f"{_AGENT}.dynamic_rendezvous:DynamicRendezvousHandler"


def _loopback_store(
    port: int, world_size: int | None, is_master: bool, *args: Any, **options: Any
) -> Any:
    from torch.distributed import TCPStore

    if is_master:
        # If the port is taken, torch either shares its own server there or raises its usual error.
        with suppress(OSError):
            listener = socket.create_server((_LOOPBACK, port))
            port = listener.getsockname()[1]
            options["master_listen_fd"] = listener.detach()
    return TCPStore(_LOOPBACK, port, world_size, is_master, *args, **options)


def _is_on_this_node(host: str, world_size: int) -> bool:
    """Whether every rank that will use this store is here. Node 0 of many may say localhost too."""
    placement = current_placement()
    if placement:
        ranks_here = placement.world_size if placement.single_node else 1
    else:  # Lightning's own ranks, to which our strategies have given this
        ranks_here = int(os.environ.get("CCL_LOCAL_SIZE") or 1)
    ours = host in (*_LOCAL_NAMES, os.environ.get("MASTER_ADDR"))
    return ours and world_size in (1, ranks_here)


def _refuse_if_open(port: int) -> None:
    """The check of the outcome, for a torch that has come to make its store in another way."""
    import psutil

    sockets = psutil.Process().net_connections("tcp")
    addresses = {s.laddr.ip for s in sockets if s.status == "LISTEN" and s.laddr.port == port}
    if addresses - set(_LOCAL_NAMES):
        raise RuntimeError(
            f"ds_xpu could not keep this torch's store, which has no password, on loopback: port "
            f"{port} is open to the network. Upgrade ds_xpu, or accept that with {_SWITCH}=0."
        )


def _confine_ranks() -> None:
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    stock_store, stock_create = rendezvous.TCPStore, rendezvous._create_c10d_store
    seen_ports = set()

    def confines(host: str, world_size: int) -> bool:
        return _is_on_this_node(host, world_size) and bool(activation.choose().kind)

    def store(
        host_name: str, port: int, world_size: int, is_master: bool, *args: Any, **options: Any
    ) -> Any:
        seen_ports.add(port)
        if confines(host_name, world_size):
            return _loopback_store(port, world_size, is_master, *args, **options)
        return stock_store(host_name, port, world_size, is_master, *args, **options)

    @wraps(stock_create)
    def create(host: str, port: int, rank: int, world_size: int, *args: Any, **options: Any) -> Any:
        made = stock_create(host, port, rank, world_size, *args, **options)
        # If torch did come through `store`, an open server on this port is the script's own.
        if port not in seen_ports and confines(host, world_size):
            _refuse_if_open(made.port)
        return made

    rendezvous.TCPStore, rendezvous._create_c10d_store = store, create


def _agent_store(
    host: str,
    port: int,
    world_size: int | None = None,
    is_master: bool = False,
    *args: Any,
    **options: Any,
) -> Any:
    from torch.distributed import TCPStore

    if host in _LOCAL_NAMES:
        return _loopback_store(port, world_size, is_master, *args, **options)
    return TCPStore(host, port, world_size, is_master, *args, **options)  # a shared rendezvous


def _workers_store(handler: object, master_addr: str, master_port: int) -> Any:
    return _agent_store(master_addr, master_port, is_master=True, multi_tenant=True)


def _confine_torchrun() -> None:
    from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

    api: Any = sys.modules["torch.distributed.launcher.api"]
    stock_launch = api.launch_agent

    @wraps(stock_launch)
    def launch_agent(config: Any, *args: Any, **kwargs: Any) -> Any:
        if config.max_nodes != 1 or not activation.choose().kind:
            return stock_launch(config, *args, **kwargs)
        config = replace(config, local_addr=config.local_addr or _LOOPBACK)
        if config.rdzv_backend == "static" and config.rdzv_endpoint:
            _, port = parse_rendezvous_endpoint(config.rdzv_endpoint, -1)
            config.rdzv_endpoint = _LOOPBACK if port == -1 else f"{_LOOPBACK}:{port}"
        from unittest.mock import patch

        from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
        from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend as c10d
        from torch.distributed.elastic.rendezvous import static_tcp_rendezvous as static
        from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler

        stock_start = LocalElasticAgent._start_workers
        is_local = parse_rendezvous_endpoint(config.rdzv_endpoint, -1)[0] in _LOCAL_NAMES

        def start_workers(agent: Any, group: Any) -> Any:
            if is_local:
                _refuse_if_open(group.master_port)
            return stock_start(agent, group)

        with (
            patch.object(LocalElasticAgent, "_start_workers", start_workers),
            patch.object(static, "TCPStore", _agent_store),
            patch.object(c10d, "TCPStore", _agent_store),
            patch.object(DynamicRendezvousHandler, "_create_tcp_store_server", _workers_store),
        ):
            return stock_launch(config, *args, **kwargs)

    api.launch_agent = launch_agent


RANKS = Patch(
    name="loopback_store",
    reason=_REASON,
    replaces=(
        "torch.distributed.rendezvous:_create_c10d_store",
        "torch.distributed.rendezvous:TCPStore",
    ),
    apply=_confine_ranks,
    after="torch",
    switch=_SWITCH,
)
TORCHRUN = Patch(
    name="torchrun_loopback_store",
    reason=_REASON,
    replaces=(
        "torch.distributed.launcher.api:launch_agent",
        f"{_AGENT}.static_tcp_rendezvous:TCPStore",
        f"{_AGENT}.c10d_rendezvous_backend:TCPStore",
        f"{_HANDLER}._create_tcp_store_server",
        "torch.distributed.elastic.agent.server."
        "local_elastic_agent:LocalElasticAgent._start_workers",
    ),
    apply=_confine_torchrun,
    after="torch.distributed.launcher.api",
    switch=_SWITCH,
)
