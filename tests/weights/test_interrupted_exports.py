"""An export runs on several processes, and one that was killed is resumed."""

import multiprocessing
import os
import shutil
import signal
from functools import partial

import psutil
import pytest

from harness.commands import assert_identical, command, into, read_safetensors, wait_until
from harness.releases import release, write_release
from harness.scenarios import merged

KILLED = -signal.SIGKILL
VISION = "model.visual."


def convert(source, folder):
    command("train", {"model": {"path": str(source)}, "train": {"train_iters": 0}}, into(folder)).succeeded()


class Exports:
    """A converted release, whose vision tower each export carries over from the source."""

    def __init__(self, folder):
        self.folder = folder
        self.config, self.tensors = release("qwen3.5-moe")
        self.source = write_release(folder / "source", self.config, self.tensors)
        self.destination = folder / "run" / "hf"
        convert(self.source, folder / "run")

    def run(self, *arguments, workers=1, at_task=None, action=None):
        """Returns the result, and the process of each task that was run."""
        log = self.folder / "tasks"
        log.write_text("")
        document = merged({"model": {"path": str(self.source)}}, into(self.folder / "run"))
        prepare = partial(in_small_tasks, log, at_task, action)
        result = command("export", document, arguments=["--workers", workers, *arguments], prepare=prepare)
        return result, list(map(int, log.read_text().split()))

    def kill(self, *arguments, at_task=5):
        result, _ = self.run(*arguments, at_task=at_task, action=die)
        assert result.status == KILLED

    def partials(self):
        return list(self.destination.parent.glob(".hf.*.partial"))


@pytest.fixture
def exports(tmp_path):
    return Exports(tmp_path)


def in_small_tasks(log, at_task, action):
    """Logs each task's process. `action` comes once task number `at_task` has written one of its parts."""
    from mcore_qwen35.weights.export import tasks as export_tasks
    from mcore_qwen35.weights.hf import tensor_files

    export_tasks.FLUSH_BYTES = 8_000
    tensor_files.SHARD_BYTES = 40_000
    run = export_tasks.Task.run

    def logged(task, targets):
        with log.open("a") as file:
            print(os.getpid(), file=file)
        if at_task and len(log.read_text().split()) >= at_task:
            task.parts[0].write(targets)
            action()
        return run(task, targets)

    export_tasks.Task.run = logged


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_killed_export_keeps_the_earlier_one_and_resumes_on_several_processes_to_the_same_bytes(exports):
    _, all_tasks = exports.run()
    earlier = files_of(exports.destination)
    exports.kill(at_task=5)
    assert files_of(exports.destination) == earlier

    result, tasks = exports.run(workers=3)
    assert "Resuming an interrupted export" in result.succeeded().err
    assert len(tasks) == len(all_tasks) - 4
    assert all_tasks[0] not in tasks and len(set(tasks)) > 1
    assert files_of(exports.destination) == earlier
    assert_identical(read_safetensors(exports.destination), exports.tensors)
    assert not exports.partials()


def test_an_interrupted_export_of_another_checkpoint_is_not_resumed(exports, tmp_path):
    others = {name: tensor if name.startswith(VISION) else tensor + 1 for name, tensor in exports.tensors.items()}
    convert(write_release(tmp_path / "other-source", exports.config, others), tmp_path / "other")
    exports.kill("--checkpoint", tmp_path / "other", "--source", exports.source)
    assert not exports.destination.exists()
    exports.run()[0].succeeded()
    assert_identical(read_safetensors(exports.destination), exports.tensors)
    assert not exports.partials()


def test_an_interrupted_export_is_not_resumed_once_its_source_was_written_to(exports):
    exports.kill()
    write_release(exports.source, exports.config, exports.tensors)
    assert "Resuming" not in exports.run()[0].succeeded().err


def test_a_shard_that_was_cut_short_since_the_kill_is_written_again(exports):
    exports.kill()
    (interrupted,) = exports.partials()
    os.truncate(min(interrupted.glob("*.safetensors")), 100)
    exports.run()[0].succeeded()
    assert_identical(read_safetensors(exports.destination), exports.tensors)


def test_a_killed_worker_gives_one_message_and_the_export_resumes(exports):
    result, _ = exports.run(workers=2, at_task=6, action=die)
    result.assert_refused("was killed", "resumes", status=1)
    assert not exports.destination.exists()
    assert "Resuming" in exports.run()[0].succeeded().err
    assert_identical(read_safetensors(exports.destination), exports.tensors)


def kill_the_parent():
    os.kill(multiprocessing.parent_process().pid, signal.SIGKILL)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_workers_end_with_a_killed_export(exports):
    result, workers = exports.run(workers=2, at_task=3, action=kill_the_parent)
    assert result.status == KILLED
    wait_until(lambda: all(map(has_ended, workers)))


def test_an_earlier_export_that_a_kill_left_under_its_hidden_name_is_put_back(exports):
    exports.run()[0].succeeded()
    shutil.move(exports.destination, exports.destination.with_name(".hf.previous"))
    exports.kill()
    assert_identical(read_safetensors(exports.destination), exports.tensors)
