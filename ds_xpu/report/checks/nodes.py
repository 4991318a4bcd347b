"""The device nodes, and this user's right to open them."""

import errno
import grp
import os
import pwd
import stat
from pathlib import Path

from ds_xpu.commands.findings import Check, count, fix
from ds_xpu.report.checks.blame import Symptom
from ds_xpu.report.machine import Machine

_BY_PATH = "-v /dev/dri/by-path:/dev/dri/by-path:ro"
_GROUP_MAY_USE = stat.S_IRGRP | stat.S_IWGRP


def present(machine: Machine) -> Check:
    if machine.is_wsl:
        return _present_under_wsl(machine)
    if nodes := _nodes(machine):
        return Check("nodes.present", "ok", f"{count(len(nodes), 'render node')} in /dev/dri")
    if machine.in_container:
        name = next((gpu.render_node for gpu in machine.training_gpus), None) or "renderD128"
        summary = "This container was not given the GPU's render node."
        flags = f'--device /dev/dri --group-add "$(stat -c %g /dev/dri/{name})" {_BY_PATH}'
        advice = fix("Add this to docker run:", flags)
    else:
        summary = "The GPU has no render node in /dev/dri."
        advice = fix("See what the kernel driver says:", "sudo dmesg | grep -E 'i915|xe '")
    return Symptom("nodes.present", "fail", summary, advice, causes=("pci.devices", "pci.driver"))


def access(machine: Machine) -> Check:
    if machine.is_wsl:
        return Check("nodes.access", "skip", "WSL has no render nodes to open.")
    nodes = _nodes(machine)
    if not nodes:
        return Symptom("nodes.access", "fail", "No node to open.", causes=("nodes.present",))
    opened = sum(error is None for error in nodes.values())
    denied = [node for node, error in nodes.items() if error and error.errno == errno.EACCES]
    if denied:
        return Check("nodes.access", "warn" if opened else "fail", *_why_denied(machine, denied[0]))
    # A scheduler shuts a job out of the other cards on purpose.
    if opened:
        return Check("nodes.access", "ok", f"This user can open {opened} of {len(nodes)}.")
    node, error = next(iter(nodes.items()))
    return Check(
        "nodes.access",
        "fail",
        f"/dev/dri/{node.name} does not open ({error and error.strerror}), though its permissions "
        "allow it: the job or container was given no GPU.",
        fix(
            "Ask for one, with --device /dev/dri in Docker, or in Slurm with:", "--gpus-per-node=1"
        ),
    )


def by_path(machine: Machine) -> Check:
    if machine.is_wsl or len(machine.usable(machine.masked_devices)) < 2:
        return Check("nodes.by-path", "skip", "Needed only for collectives between devices.")
    folder = os.environ.get("CCL_DRMFD_DEV_RENDER_DIR_PATH") or "/dev/dri/by-path"
    if os.path.isdir(machine.root / folder.lstrip("/")):
        return Check("nodes.by-path", "ok", f"{folder} is there for oneCCL.")
    if machine.in_container:
        advice = fix("Add this to docker run:", _BY_PATH)
    else:
        advice = fix("Have udev make it:", "sudo udevadm trigger --subsystem-match=drm")
    summary = f"{folder} is missing, and oneCCL needs it to join several devices."
    return Check("nodes.by-path", "warn", summary, advice)


def _nodes(machine: Machine) -> dict[Path, OSError | None]:
    """The nodes that exist, each with the error from opening it."""
    return {
        machine.root / "dev/dri" / gpu.render_node: machine.node_errors[gpu.address]
        for gpu in machine.training_gpus
        if gpu.render_node and not isinstance(machine.node_errors[gpu.address], FileNotFoundError)
    }


def _present_under_wsl(machine: Machine) -> Check:
    missing = [path for path in ("dev/dxg", "usr/lib/wsl") if not (machine.root / path).exists()]
    if not missing:
        return Check("nodes.present", "ok", "/dev/dxg, through which WSL reaches the GPU")
    if machine.in_container:
        advice = fix("Add this to docker run:", "--device /dev/dxg -v /usr/lib/wsl:/usr/lib/wsl")
    else:
        advice = fix("Install Intel's graphics driver in Windows, then run there:", "wsl --update")
    summary = f"/{missing[0]} is missing, and WSL reaches the GPU through it."
    return Check("nodes.present", "fail", summary, advice)


def _why_denied(machine: Machine, node: Path) -> tuple[str, str]:
    denied = f"This user may not open /dev/dri/{node.name}"
    if not os.access(node.parent, os.X_OK):
        return f"{denied}: /dev/dri is closed.", fix("Open it:", "sudo chmod 755 /dev/dri")
    status = node.stat()
    gid = status.st_gid
    if status.st_mode & _GROUP_MAY_USE != _GROUP_MAY_USE or (gid == 0 and not machine.in_container):
        command = "sudo chgrp render /dev/dri/renderD* && sudo chmod g+rw /dev/dri/renderD*"
        return f"{denied}, which is closed to all but root.", fix("Open it to a group:", command)
    if machine.in_container:
        advice = fix("Add this to docker run:", f"--group-add {gid}")
        return f"{denied}: the container lacks its group, {gid}.", advice
    try:
        group, user = grp.getgrgid(gid).gr_name, pwd.getpwuid(os.getuid())
    except KeyError:
        group, is_member = str(gid), False
    else:
        is_member = gid in os.getgrouplist(user.pw_name, user.pw_gid)
    if is_member:
        advice = fix("Log in again, or for this shell alone:", f"newgrp {group}")
        return f"{denied}: this login is older than the user's joining the group {group}.", advice
    advice = fix("Join it, then log in again:", f'sudo usermod -aG {group} "$USER"')
    return f"{denied}, which belongs to the group {group}.", advice
