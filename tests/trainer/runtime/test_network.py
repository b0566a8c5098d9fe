import os
import resource
import socket
from types import SimpleNamespace

import psutil
import pytest

from harness.ranks import on_one_rank
from mcore_qwen35.errors import UserError
from mcore_qwen35.trainer.runtime.network import allow_sockets_for, choose_gloo_interface

NODE = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eno1": "fe80::1", "eth0": "192.0.2.1", "eth01": "192.0.2.2"}


@pytest.mark.parametrize(
    ("exported", "interfaces", "chosen"),
    [
        ({"LOCAL_WORLD_SIZE": "16"}, NODE, "lo"),
        ({}, NODE, "eth0"),
        ({}, NODE | {"ibs2": "192.0.2.3"}, "ibs2"),
        ({"NCCL_SOCKET_IFNAME": "bond,eth"}, NODE | {"ibs2": "192.0.2.3"}, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "=eth01"}, NODE, "eth01"),
        ({"NCCL_SOCKET_IFNAME": "^=lo,docker0,eth0"}, NODE, "eth01"),
        ({"NCCL_SOCKET_IFNAME": "eth", "GLOO_SOCKET_IFNAME": "eth01"}, NODE, "eth01"),
        ({"NCCL_CONF_FILE": "site.conf"}, NODE | {"ibs2": "192.0.2.3"}, "eth01"),
        ({}, {"lo": "127.0.0.1"}, None),
    ],
)
def test_gloo_takes_the_interface_that_nccl_does(monkeypatch, tmp_path, exported, interfaces, chosen):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site.conf").write_text("NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME==eth01\n")
    addresses = {
        name: [SimpleNamespace(family=socket.AF_INET6 if ":" in address else socket.AF_INET, address=address)]
        for name, address in interfaces.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(interfaces, SimpleNamespace(isup=True)))
    monkeypatch.setattr(os, "environ", {"LOCAL_WORLD_SIZE": "8"} | exported)
    choose_gloo_interface(ranks=16)
    assert os.environ.get("GLOO_SOCKET_IFNAME") == chosen


def _under_a_hard_limit_of_4096():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 4096))
    allow_sockets_for(512)
    with pytest.raises(UserError, match="2048 ranks needs about 6400 open files on each.* 4096.*ulimit"):
        allow_sockets_for(2048)
    return resource.getrlimit(resource.RLIMIT_NOFILE)


def test_the_limit_on_open_files_is_raised_or_named():
    assert on_one_rank(_under_a_hard_limit_of_4096) == (4096, 4096)
