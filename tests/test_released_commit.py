"""Each released commit's own code stores runs, and today's goes on from them."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from harness.chat import CHATML, write_tokenizer
from harness.commands import command, into, read_metrics
from harness.drafters import DFLASH
from harness.scenarios import merged, parallel, without_times
from harness.tiny import random_tensors, text_config, write_checkpoint, write_rows
from mcore_qwen35 import Layout, Placement, UserError, integrations
from mcore_qwen35.trainer.config.loading import load_config
from mcore_qwen35.trainer.config.run import resolve_run

RELEASES = ["5831950", "f7c981d"]
ROOT = Path(__file__).parents[1]
KINDS = {
    "full": {},
    "lora": {"train": {"trainable": "lora"}},
    "head": {"train": {"trainable": "mtp"}, "mtp": {"num_steps": 2}},
    "dflash": DFLASH,
}
# Each run is a fork of one process, which pays for the imports once.
_TRAIN_EACH = """
import os, sys
import mcore_qwen35
from mcore_qwen35.cli.main import run_command
try:
    from mcore_qwen35.compat.device import start_device
except ImportError:
    from mcore_qwen35.runtime.device import start_device
assert mcore_qwen35.__file__.startswith(os.getcwd())
start_device()
for path in sys.argv[1:]:
    if not os.fork():
        os._exit(run_command(["train", path]))
    assert os.wait()[1] == 0
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs a clone with the project's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder := tmp_path_factory.mktemp(request.param), filter="data")
    return folder


@pytest.fixture(scope="module")
def stored(release, base):
    """Each kind's document, after the release has trained it for four iterations and saved at the second."""
    common = {"train": {"train_iters": 4, "save_interval": 2}, "data": {"cache_dir": str(release / "cache")}}
    common["optimizer"] = {"lr": 1e-3}
    documents = {kind: merged(base(), common, own, into(release / kind)) for kind, own in KINDS.items()}
    for kind, document in documents.items():
        (release / f"{kind}.yaml").write_text(yaml.safe_dump(document))
    words = [sys.executable, "-c", _TRAIN_EACH, *(f"{kind}.yaml" for kind in KINDS)]
    result = subprocess.run(
        words, cwd=release, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert result.returncode == 0, result.stderr
    return documents


@pytest.mark.parametrize("kind", KINDS)
def test_its_checkpoint_and_token_cache_resume_to_the_same_losses(release, stored, kind):
    expected, cached = read_metrics(release / kind), sorted((release / "cache").rglob("*"))
    shutil.rmtree(release / kind / "checkpoints" / "iter_0000004")
    result = command("train", stored[kind], parallel("Etttt|mL"), {"train": {"train_iters": 3}}).succeeded()
    assert "at iteration 2 of 3" in result.out
    # Today's checkpoint of such a run must hand its defaults on.
    command("train", stored[kind], into(release / kind, export=True)).succeeded()
    assert cached and sorted((release / "cache").rglob("*")) == cached
    for ours, theirs in zip(read_metrics(release / kind), expected, strict=True):
        for name, value in without_times(theirs).items():
            assert ours[name] == (None if value is None else pytest.approx(value, rel=1e-4)), name


def train_with_release(release, document):
    (release / "chat.yaml").write_text(yaml.safe_dump(document))
    subprocess.run([sys.executable, "-c", _TRAIN_EACH, "chat.yaml"], cwd=release, capture_output=True, check=True)


def chat_document(base, folder, rows, template):
    config = text_config(vocab_size=300)
    model = write_tokenizer(write_checkpoint(folder / "model", config, random_tensors(config)), ["a b"], 300, template)
    path = write_rows(folder / "chat.jsonl", rows)
    data = {"train": str(path), "valid": None, "seq_length": 96, "cache_dir": str(folder / "cache")}
    own = {"model": {"path": str(model)}, "data": data, "train": {"train_iters": 1, "global_batch_size": 1}}
    return merged(base(), own, into(folder / "old"))


SAID = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


def test_a_run_on_conversations_that_it_misread_goes_on_with_its_tokens_and_a_new_run_does_not(release, base, tmp_path):
    document = chat_document(base, tmp_path, [{"messages": SAID, "weight": 0}, {"messages": SAID}], CHATML)
    document = merged(document, {"data": {"packing": True}})
    train_with_release(release, document)
    command("train", document, into(tmp_path / "new")).succeeded()
    assert "as an earlier release read it" in command("train", document, {"train": {"train_iters": 2}}).succeeded().out
    counts = [row["supervised_tokens"] for name in ("old", "new") for row in read_metrics(tmp_path / name)]
    assert counts == [4, 4, 2]  # "b" and the end of its turn, once or twice


def test_its_defaults_give_a_run_the_same_tokens_though_the_cache_is_gone(release, base, tmp_path, shared_data):
    """Today's defaults would split the first row, drop the second's null, and refuse to cut the third."""
    thought = SAID[1] | {"reasoning_content": "c"}
    calling = SAID[1] | {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"x": None}}}]}
    conversations = [[SAID[0], thought] * 2, [SAID[0], calling], [SAID[0], SAID[1] | {"content": "b " * 200}]]
    template = (shared_data / "templates" / "qwen3_5_think.jinja").read_text()
    document = chat_document(base, tmp_path, [{"messages": messages} for messages in conversations], template)
    train_with_release(release, document)
    shutil.rmtree(tmp_path / "cache")
    assert "at iteration 1 of 2" in command("train", document, {"train": {"train_iters": 2}}).succeeded().out


def test_its_yaml_files_and_public_names_still_work(release):
    assert len([resolve_run(load_config(path)) for path in (release / "configs").glob("*.yaml")]) > 5
    placement = Placement(Layout.parse("Ett|tt|m|L"), tied_embeddings=True)
    assert len(placement.stages) == 4 and placement.replicas
    with pytest.raises(UserError):
        Layout.parse("tL")
    plugin = integrations.MS_SWIFT_PLUGIN.relative_to(ROOT)
    assert callable(integrations.register) and (ROOT / plugin).read_bytes() == (release / plugin).read_bytes()
