"""Prepares a rank for gloo's sockets, which carry a job's flags and objects while NCCL carries its tensors."""

import os
import resource
import socket
from pathlib import Path

import psutil

from mcore_qwen35.errors import UserError

# Each gloo group keeps a socket to every other rank. Training has one, saving another, and NCCL takes as many again.
_SOCKETS_FOR_EACH_RANK = 3
_OTHER_FILES = 256
_NCCL_VARIABLE = "NCCL_SOCKET_IFNAME"
# In that variable's syntax, what NCCL tries in turn where it is unset.
_NCCL_DEFAULTS = ("ib", "^docker,lo,virbr")


def allow_sockets_for(ranks: int) -> None:
    """Raises this process's limit on open files, which is often 1,024, to the most that it may have."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _SOCKETS_FOR_EACH_RANK * ranks + _OTHER_FILES
    if hard_limit != resource.RLIM_INFINITY and hard_limit < needed:
        raise UserError(
            f"A job of {ranks} ranks needs about {needed} open files on each, and this process may have {hard_limit}. "
            "Raise the hard limit (`ulimit -Hn`), with Docker by `--ulimit nofile=65536`."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def choose_gloo_interface(ranks: int) -> None:
    """Sets GLOO_SOCKET_IFNAME, unless the user has.

    By itself gloo listens on the address of the host's name, which on many hosts is a loopback address that no other
    node can reach. The job can't start unless NCCL's interface works, so gloo takes the same one.
    """
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    is_one_node = ranks == int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    interface = "lo" if is_one_node else _interface_of_nccl()
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _interface_of_nccl() -> str | None:
    asked = _asked_of_nccl()
    usable = _usable_interfaces()
    patterns = (asked,) if asked else _NCCL_DEFAULTS
    for pattern in patterns:
        for name in usable:
            if _matches(name, pattern):
                return name
    return None


def _asked_of_nccl() -> str | None:
    """Returns NCCL_SOCKET_IFNAME as NCCL finds it: in the environment, the user's file, and then the site's."""
    if os.environ.get(_NCCL_VARIABLE):
        return os.environ[_NCCL_VARIABLE]
    users_file = Path(os.environ.get("NCCL_CONF_FILE") or "~/.nccl.conf").expanduser()
    for path in (users_file, Path("/etc/nccl.conf")):
        if not path.is_file():
            continue
        for line in path.read_text().splitlines():
            name, _, value = line.partition("=")
            if name == _NCCL_VARIABLE:
                return value
    return None


def _usable_interfaces() -> list[str]:
    """Returns the interfaces that are up, and have an IP address that reaches beyond their own link."""
    states = psutil.net_if_stats()
    usable = []
    for name, addresses in psutil.net_if_addrs().items():
        has_address = any(
            address.family in (socket.AF_INET, socket.AF_INET6) and not address.address.startswith("fe80:")
            for address in addresses
        )
        if has_address and name in states and states[name].isup:
            usable.append(name)
    return usable


def _matches(name: str, pattern: str) -> bool:
    """NCCL's pattern is a list of prefixes. A leading ^ excludes them, and a leading = makes them whole names."""
    excludes = pattern.startswith("^")
    pattern = pattern.removeprefix("^")
    is_exact = pattern.startswith("=")
    listed = tuple(filter(None, pattern.removeprefix("=").split(",")))
    is_listed = name in listed if is_exact else name.startswith(listed)
    return is_listed != excludes
