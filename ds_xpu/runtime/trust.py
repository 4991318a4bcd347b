"""Whether another user could have written a file. The cache holds code, which we run."""

import grp
import os
import pwd
import stat
from contextlib import suppress

# What a container shows as the owner of any file whose real owner it cannot name.
_UNKNOWN_USER = 65534


def distrust(descriptor: int) -> str | None:
    """Why an open file or folder may hold another user's code, or None if it cannot."""
    status = os.fstat(descriptor)
    # Whoever owns the install could change this very check.
    administrators = {0, _install_owner()} - {_UNKNOWN_USER}
    if status.st_uid != os.geteuid() and status.st_uid not in administrators:
        return f"it belongs to user {status.st_uid}"
    if status.st_mode & stat.S_IWOTH:
        return "every user may write to it"
    if status.st_mode & stat.S_IWGRP and (not _has_private_group(status) or _has_acl(descriptor)):
        return "its group may write to it"
    return None


def _install_owner() -> int:
    return os.stat(__file__).st_uid


def _has_private_group(status: os.stat_result) -> bool:
    """Ubuntu and Fedora give each user a group of one, and let it write all that the user makes."""
    with suppress(KeyError):
        user, group = pwd.getpwuid(status.st_uid).pw_name, grp.getgrgid(status.st_gid)
        return {group.gr_name, *group.gr_mem} == {user}
    return False


def _has_acl(descriptor: int) -> bool:
    """With one, the group's bits stand for every user that it names."""
    with suppress(OSError):
        return any("acl" in name for name in os.listxattr(descriptor))
    return False
