"""A cheap launcher: `python -m tests.rigs.fork_ranks NODES RANKS_PER_NODE PORT SCRIPT [ARG...]`.

It imports torch and DeepSpeed once and forks the ranks, where `deepspeed` imports them in the
runner, the launcher and every rank. FORK_PRELOAD names more modules to import, with commas.
"""

import gc
import os
import runpy
import signal
import sys
from importlib import import_module
from pathlib import Path

# torch.optim imports torch._dynamo on first use, which takes as long as torch itself.
PRELOAD = ["torch", "torch._dynamo", "deepspeed"]


def run_rank(rank, ranks_per_node, script, args):
    node, local_rank = divmod(rank, ranks_per_node)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), CROSS_RANK=str(node))
    sys.argv = [script, *args]
    sys.path[0] = str(Path(script).parent)
    runpy.run_path(script, run_name="__main__")


def wait_for(children):
    while children:
        pid, status = os.wait()
        children.discard(pid)
        if status:
            for other in children:
                os.kill(other, signal.SIGKILL)
            sys.exit(f"A rank ended with status {os.waitstatus_to_exitcode(status)}.")


def main(nodes, ranks_per_node, port, script, *args):
    world_size = int(nodes) * int(ranks_per_node)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE=str(world_size))
    os.environ.update(LOCAL_SIZE=ranks_per_node, CROSS_SIZE=nodes)
    for module in [*PRELOAD, *filter(None, os.environ.get("FORK_PRELOAD", "").split(","))]:
        import_module(module)
    # DeepSpeed collects garbage often, and each pass would walk everything imported so far.
    gc.freeze()

    children = set()
    for rank in range(world_size):
        pid = os.fork()
        if pid == 0:
            return run_rank(rank, int(ranks_per_node), script, args)
        children.add(pid)
    return wait_for(children)


if __name__ == "__main__":
    main(*sys.argv[1:])
