"""One process asks the Hub for the whole job. The Hub is a stand-in, whose `main` moves on after every call."""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from harness.commands import command, into, read_metrics, started_command
from harness.ranks import on_ranks
from harness.scenarios import merged, parallel
from mcore_qwen35.trainer.runtime import hub_store
from mcore_qwen35.trainer.runtime.launch import RENDEZVOUS_VARIABLE
from mcore_qwen35.weights.sources.models import locate_model
from tests.cli.test_launching import TORCHRUN, free_port

HUB_MODEL = {"model": {"path": "Qwen/Tiny"}}
FIRST_COMMIT = "0" * 40


def calls(folder):
    return [json.loads(line) for line in (folder / "calls").read_text().splitlines()]


def record(folder, what, revision):
    """Returns the commit that the call gets."""
    commit = revision or f"{len(calls(folder)) if (folder / 'calls').exists() else 0:040x}"
    with (folder / "calls").open("a") as file:
        file.write(json.dumps([what, Path.cwd().name, commit]) + "\n")
    return commit


def enter_node(folder, ranks_a_node):
    """The stand-ins' caches are relative paths, so a working directory is a node's own disk."""
    os.environ["GROUP_RANK"] = str(int(os.environ["RANK"]) // ranks_a_node)
    (disk := folder / f"node{os.environ['GROUP_RANK']}").mkdir(exist_ok=True)
    os.chdir(disk)


def serve(folder, model, ranks_a_node=8, before=None):
    import huggingface_hub

    def snapshot_download(repository, allow_patterns, revision=None):
        what = "weights" if "*.safetensors" in allow_patterns else "config"
        snapshot = Path("snapshots", record(folder, what, revision))
        if before:
            before(folder, what)
        snapshot.mkdir(parents=True, exist_ok=True)
        for path in (path for pattern in allow_patterns for path in Path(model).glob(pattern)):
            shutil.copy(path, snapshot)
        return str(snapshot)

    def parse_safetensors_file_metadata(repository, filename, revision):
        if not Path(model, filename).exists():
            response = SimpleNamespace(status_code=404, headers={}, request=None)
            raise huggingface_hub.errors.HfHubHTTPError("404 Not Found", response=response)
        return huggingface_hub.parse_local_safetensors_file_metadata(Path(model, filename))

    enter_node(folder, ranks_a_node)
    huggingface_hub.snapshot_download = snapshot_download
    huggingface_hub.parse_safetensors_file_metadata = parse_safetensors_file_metadata


def share_impatiently():
    hub_store._LONGEST_PAUSE_SECONDS = 0.1
    hub_store._STRAGGLER_SECONDS = 1
    hub_store.share_hub_calls()


def test_ranks_that_share_a_cache_ask_once_and_take_config_and_weights_from_one_commit(base, one_rank, tmp_path):
    prepare = partial(serve, tmp_path, base()["model"]["path"])
    command("train", base(), HUB_MODEL, parallel(pp=2), into(tmp_path), ranks=2, prepare=prepare).succeeded()
    assert calls(tmp_path) == [["config", "node0", FIRST_COMMIT], ["weights", "node0", FIRST_COMMIT]]
    assert read_metrics(tmp_path)[2]["lm_loss"] == pytest.approx(one_rank(base()).metrics[2]["lm_loss"], rel=1e-5)


def _refuse(folder, what):
    time.sleep(0.5)
    raise ConnectionError("429 Too Many Requests\nand more")


def test_hubs_refusal_is_heard_once_and_ends_every_rank(base, tmp_path):
    prepare = partial(serve, tmp_path, None, before=_refuse)
    with started_command("train", base(), HUB_MODEL, into(tmp_path), ranks=3, prepare=prepare) as (ranks, result):
        for rank in ranks:
            rank.join(20)
        assert [rank.exitcode for rank in ranks] == [2, 2, 2]
        result().assert_refused("model.path: Qwen/Tiny", "429 Too Many Requests")
    assert len(calls(tmp_path)) == 1


def _second_node_is_slow(folder, what):
    if [call[0] for call in calls(folder)].count("weights") == 2:
        time.sleep(2)
        (folder / "downloaded").touch()


def _weights_on_two_nodes(folder, model):
    serve(folder, model, ranks_a_node=2, before=_second_node_is_slow)
    share_impatiently()
    weights = locate_model("Qwen/Tiny").weights_folder()
    return weights.name, any(weights.glob("*.safetensors")), (folder / "downloaded").exists()


def test_each_node_with_its_own_cache_downloads_once_and_all_wait_for_the_slowest(base, tmp_path):
    assert on_ranks(4, _weights_on_two_nodes, tmp_path, base()["model"]["path"]) == [(FIRST_COMMIT, True, True)] * 4
    assert sorted(calls(tmp_path)) == [
        [what, node, FIRST_COMMIT] for what in ("config", "weights") for node in ("node0", "node1")
    ]


def _locate_on_rank_1(folder, model):
    serve(folder, model)
    share_impatiently()
    return os.environ["RANK"] == "1" and locate_model("Qwen/Tiny").weights_folder().name


def test_call_that_rank_0_never_makes_is_answered(base, tmp_path):
    assert on_ranks(2, _locate_on_rank_1, tmp_path, base()["model"]["path"]) == [False, FIRST_COMMIT]


def _read_dataset(folder):
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    import datasets

    from mcore_qwen35.trainer.config.data_section import Source
    from mcore_qwen35.trainer.data.readers.arrow_records import dataset_records
    from mcore_qwen35.trainer.data.readers.locations import locate

    def load_dataset(name, subset, revision):
        commit = record(folder, name, revision)
        datasets.Dataset.from_list([{"text": commit}, {"text": "b"}]).save_to_disk(commit, num_shards=2)
        files = sorted(Path(commit).glob("*.arrow"))
        split = datasets.load_from_disk(commit)
        datasets.Dataset.cache_files = [{"filename": str(path)} for path in files]  # relative, and so the node's own
        return {"train": split}

    datasets.load_dataset = load_dataset
    enter_node(folder, ranks_a_node=2)
    hub_store.share_hub_calls()
    location = locate("data.train", Source(path="hf://owner/name"))
    return [row["text"] for _, row in dataset_records(location, keeps_null_arguments=False)]


def test_dataset_is_loaded_once_on_each_node_at_one_commit(tmp_path):
    pytest.importorskip("datasets")
    assert on_ranks(3, _read_dataset, tmp_path) == [[FIRST_COMMIT, "b"]] * 3
    assert sorted(calls(tmp_path)) == [["owner/name", node, FIRST_COMMIT] for node in ("node0", "node1")]


def _ask_on_one_rank_alone(folder, model, port, asker):
    """As when it builds the token cache, whose lock the other waits for."""
    import torch.distributed as dist

    del os.environ[RENDEZVOUS_VARIABLE]
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    serve(folder, model)
    hub_store.share_hub_calls()
    if os.environ["RANK"] == asker:
        locate_model("Qwen/Tiny")
    while not (folder / "calls").exists():
        time.sleep(0.05)
    dist.init_process_group("gloo")


@pytest.mark.parametrize("asker", ["0", "1"])
def test_without_torchruns_store_a_rank_that_asks_waits_for_no_other(base, tmp_path, asker):
    on_ranks(2, _ask_on_one_rank_alone, tmp_path, base()["model"]["path"], free_port(), asker, timeout=60)
    assert len(calls(tmp_path)) == 1


# New interpreters import this as `huggingface_hub`. Its first call runs `at_first`.
CLIENT = """
import signal

def snapshot_download(repository, allow_patterns):
    with open("calls", "a+") as file:
        file.write("0\\n")
        file.seek(0)
        if len(file.readlines()) == 1:
            {at_first}
    return {model!r}
"""


def in_new_processes(folder, model, *words, at_first="pass"):
    (folder / "huggingface_hub.py").write_text(CLIENT.format(model=model, at_first=at_first))
    environment = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}", "OMP_NUM_THREADS": "1"}
    words = [sys.executable, *map(str, words)]
    return subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)


RANK_SCRIPT = """
from mcore_qwen35.weights.sources.models import locate_model
from mcore_qwen35.trainer.runtime.hub_store import share_hub_calls

share_hub_calls()
locate_model("Qwen/Tiny")
"""


@pytest.mark.parametrize(
    "at_first",
    ['raise ConnectionError("503 Service Unavailable")', "signal.raise_signal(signal.SIGKILL)"],
    ids=["refused", "killed"],
)
def test_a_failed_download_ends_the_job_and_torchruns_restart_asks_again(base, tmp_path, at_first):
    (tmp_path / "rank.py").write_text(RANK_SCRIPT)
    job = [*TORCHRUN[1:], "--master-port", free_port(), "--nproc-per-node", 2, "--max-restarts", 1, "rank.py"]
    done = in_new_processes(tmp_path, base()["model"]["path"], *job, at_first=at_first)
    assert done.returncode == 0 and len(calls(tmp_path)) == 2, done.stderr


# The ranks stop short of importing Megatron, which takes seconds.
STOPS_EARLY = """
import os
if "RANK" in os.environ:
    import mcore_qwen35.cli.train
    mcore_qwen35.cli.train._train_on_this_rank = lambda job, config_file, context: 0
"""


def test_our_launcher_tells_its_ranks_what_it_has_heard(base, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STOPS_EARLY)
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(merged(base(), HUB_MODEL, parallel(pp=2), into(tmp_path))))
    done = in_new_processes(tmp_path, base()["model"]["path"], "-m", "mcore_qwen35", "train", "run.yaml")
    assert done.returncode == 0 and len(calls(tmp_path)) == 1, done.stderr
