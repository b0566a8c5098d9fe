import random

import pytest

from harness.commands import command, into
from harness.tiny import write_rows

ALPHABET = 12


@pytest.fixture(scope="session")
def trained(base, tmp_path_factory):
    """Each token has two equally likely successors, so the model's choice hangs on context that its head half knows."""
    folder, generator = tmp_path_factory.mktemp("trained"), random.Random(0)
    rule = [generator.sample(range(ALPHABET), ALPHABET) for _ in range(2)]
    rows = [generator.choices(range(ALPHABET), k=2) for _ in range(200)]
    for row in rows:
        while len(row) < 24:
            row.append(generator.choice(rule)[row[-1]])
    options = {
        "data": {"train": str(write_rows(folder / "rows.jsonl", [{"input_ids": row} for row in rows])), "valid": None},
        "train": {"train_iters": 20, "micro_batch_size": 8},
        "mtp": {"num_steps": 2},
    }
    command("train", base(), options, into(folder, export=True)).succeeded()
    return {"model": {"path": str(folder / "hf"), "dtype": "float32"}}
