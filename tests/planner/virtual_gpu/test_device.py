"""The virtual GPU refuses what a GPU refuses, allows what it allows, and counts exactly."""

import inspect
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from harness.ranks import RankError, on_one_rank, on_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.versions]


def evaluate(expression):
    from mcore_qwen35.trainer.groups import join_world

    join_world(torch.device("cuda"), timeout_minutes=1)
    names = {"torch": torch, "dist": dist, "gpu": torch.ones(2, 2, device="cuda"), "host": torch.ones(2, 2)}
    return str(eval(expression, names | {"ThreadPoolExecutor": ThreadPoolExecutor}).device)


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("gpu + host", "same device"),
        ("host.add_(gpu)", "same device"),
        ("host.sum().add_(gpu.sum())", "same device"),
        ("gpu @ host", "same device"),
        ("torch.stack([gpu.sum(), host.sum()])", "same device"),
        ("gpu.index_select(0, torch.tensor([1]))", "same device"),
        ("host[gpu.long()]", "same device"),
        ("gpu.long().index_put_((torch.tensor([1]),), host.long()[:1])", "same device"),
        ("torch.add(gpu.sum(), 1, out=host.sum())", "same device"),
        ("ThreadPoolExecutor().submit(gpu.numpy).result()", "Use Tensor.cpu"),
        ("dist.all_gather([gpu.clone()[0]], gpu[:, 0])", "contiguous"),
        ("gpu.T[0].detach().numpy()", "Use Tensor.cpu"),
        ("__import__('numpy').asarray(gpu)", "Use Tensor.cpu"),
        ("gpu.normal_(generator=torch.Generator())", "host generator"),
        ("host.to('cuda:1')", "This rank's GPU is cuda:0"),
        ("dist.all_reduce(host)", "NCCL group was given a tensor on the host"),
        ("dist.all_reduce(host, group=dist.new_group())", "NCCL group was given a tensor on the host"),
        ("dist.all_reduce(gpu[:, 0])", "contiguous"),
    ],
)
def test_what_a_gpu_refuses_is_an_error(expression, words):
    with pytest.raises(RankError, match=f"VirtualGpuError: .*{words}"):
        on_one_rank(evaluate, expression)


@pytest.mark.parametrize(
    ("expression", "device"),
    [
        ("gpu * host.sum()", "cuda:0"),
        ("gpu[torch.tensor([1])]", "cuda:0"),
        ("gpu.new_tensor([1.0])", "cuda:0"),
        ("host.to(gpu)", "cuda:0"),
        ("torch.nn.functional.one_hot(gpu.long())", "cuda:0"),
        ("torch.nn.Linear(2, 2).to(0).weight", "cuda:0"),
        ("torch.autograd.grad(gpu.requires_grad_().split(1)[0].sum(), gpu)[0]", "cuda:0"),
        ("host.copy_(gpu)", "cpu"),
        ("gpu.cpu().add_(host)", "cpu"),
        ("torch.zeros_like(gpu, device='cpu')", "cpu"),
        ("dist.all_reduce(host, group=dist.new_group(backend='gloo')) or host", "cpu"),
    ],
)
def test_results_are_where_a_gpu_would_put_them(expression, device):
    assert on_one_rank(evaluate, expression) == device


def _devices_in_backward():
    seen, x = [], torch.ones(2, device="cuda", requires_grad=True)
    x.register_hook(lambda grad: seen.append(grad.is_cuda))
    x.square().sum().backward()
    return seen


def test_python_sees_the_gpu_during_the_backward_pass():
    assert on_one_rank(_devices_in_backward) == [True]


def _count():
    from mcore_qwen35.planner.virtual_gpu.counts import COUNTS, MEMORY

    x = torch.ones(8, 8, device="cuda")
    COUNTS.clear()
    torch.cuda.reset_peak_memory_stats()
    first, before = inspect.currentframe().f_lineno + 1, MEMORY.allocated
    y = (x @ x.T).relu_()
    y.sum().item(), y.tolist(), y.cpu(), y.to("cpu", non_blocking=True)
    del y
    by_line = [
        {int(line.rpartition(":")[2]) - first: count for line, count in counter.items() if "test_device.py" in line}
        for counter in (COUNTS.launches, COUNTS.bytes_moved, COUNTS.host_waits)
    ]
    return by_line, torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before


def test_launches_bytes_and_host_waits_are_counted_by_source_line():
    (launches, moved, waits), peak, left = on_one_rank(_count)
    assert launches == {0: 2, 1: 3}  # the product and relu; the sum and two copies
    assert moved == {0: 3 * 256 + 256, 1: (256 + 4) + 2 * (256 + 256)}
    assert waits == {1: 3}
    assert (peak, left) == (256 + 4, 0)


def _wrap():
    kind = type("Wrapper", (torch.Tensor,), {"__torch_dispatch__": classmethod(lambda *_: NotImplemented)})
    wrapper = torch.Tensor._make_wrapper_subclass(kind, (1024,), device="cuda")
    return wrapper.is_cuda, torch.cuda.memory_allocated()


def test_a_wrapper_around_other_tensors_holds_no_memory():
    assert on_one_rank(_wrap) == (True, 0)


def _replay(waits):
    x, factor, graph = torch.ones(2, device="cuda"), torch.tensor(2.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * (x.sum().item() if waits else factor)
    x.fill_(3), factor.fill_(5)
    x = torch.zeros(2, device="cuda")
    graph.replay()
    return y.tolist()


def test_a_graph_reads_the_memory_and_the_host_values_of_its_capture_and_lets_the_host_wait_for_nothing():
    assert on_one_rank(_replay, False) == [6, 6]
    with pytest.raises(RankError, match="can't wait for the GPU while a graph is captured"):
        on_one_rank(_replay, True)


def _draw():
    torch.manual_seed(0)
    state, first = torch.cuda.get_rng_state(), torch.rand(4, device="cuda")
    on_host = torch.rand(4)
    torch.cuda.set_rng_state(state)
    return first.tolist(), torch.rand(4, device="cuda").tolist(), on_host.tolist()


def test_the_device_has_a_random_stream_of_its_own():
    first, again, on_host = on_one_rank(_draw)
    assert first == again and on_host == torch.rand(4, generator=torch.Generator().manual_seed(0)).tolist()


def _spoil_while_sending(how):
    from mcore_qwen35.trainer.groups import join_world

    join_world(torch.device("cuda"), timeout_minutes=1)
    x = torch.ones(4, device="cuda")
    work = dist.irecv(x, 0) if os.environ["RANK"] == "1" else dist.isend(x, 1)
    if os.environ["RANK"] == "0":
        x.data = x.new_empty(1) if how == "freed" else x.add_(1)
    work.wait()


@pytest.mark.parametrize("how", ["freed", "overwritten"])
def test_changing_a_tensor_before_its_send_is_waited_for_is_an_error(how):
    with pytest.raises(RankError, match=f"{how} while it was being sent"):
        on_ranks(2, _spoil_while_sending, how)
