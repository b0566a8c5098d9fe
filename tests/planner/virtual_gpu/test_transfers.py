"""The check of recorded transfers, on programs whose outcome under NCCL is known."""

import pytest

from mcore_qwen35.planner.virtual_gpu.transfers import Post, Transfer, Wait, find_fault


def fault(*programs):
    """A step is `kind peer shape`. A `+` joins steps into a batch, and a step that ends in `&` is not waited for."""

    def events(program):
        for number, step in enumerate(program):
            parts = [part.split() for part in step.rstrip("&").split("+")]
            transfers = tuple(
                Transfer(kind, "pp", tuple(map(int, peers.split(","))), shape, "here") for kind, peers, shape in parts
            )
            yield Post(number, transfers, is_batch=len(parts) > 1 or "," in step)
            yield from () if step.endswith("&") else [Wait(number)]

    return find_fault({rank: list(events(each)) for rank, each in enumerate(programs)}, "ABC")


@pytest.mark.parametrize(
    ("programs", "words"),
    [
        ((["send 1 a", "recv 1 b"], ["recv 0 a", "send 0 b"]), None),
        ((["send 1 a + recv 1 b"], ["send 0 b + recv 0 a"]), None),
        ((["send 1 a&", "recv 2 c"], ["send 2 b&", "recv 0 a"], ["send 0 c&", "recv 1 b"]), None),
        ((["send 7 a", "allreduce 0,1,7 b"], ["allreduce 0,1,7 b"]), None),
        ((["send 1 a"], ["recv 0 b"]), "A's send of a at here meets B's recv of b"),
        (
            (["send 1 a", "recv 1 b"], ["send 0 b", "recv 0 a"]),
            "wait for ever: A at its send of a at here; B at its send",
        ),
        ((["send 1 a&", "recv 1 b"], ["send 0 b&", "recv 0 a"]), "wait for ever"),
        ((["send 1 a"], ["send 2 b"], ["send 0 c"]), "wait for ever"),
        ((["send 1 a&"], []), "wait for ever: A at its send"),
        ((["allreduce 0,1 a", "send 1 b"], ["recv 0 b", "allreduce 0,1 a"]), "wait for ever"),
    ],
)
def test_faults_are_found_and_sound_programs_pass(programs, words):
    found = fault(*programs)
    assert found is None if words is None else words in found
