"""Settings that a Megatron user brings: samples, a growing batch, a warm-up's share, and saving only the weights."""

import pytest

from harness.commands import assert_identical, command, into, read_checkpoint, read_metrics
from harness.compare import assert_same_training
from harness.ranks import on_one_rank
from harness.reference import Reference
from harness.scenarios import make_run, merged, parallel, train
from mcore_qwen35 import UserError

RAMP = {"train": {"rampup_batch_size": [2, 1, 6], "global_batch_size": 5}}


def megatrons_batches(start, increment, samples, last):
    from mcore_qwen35.compat.device import setup

    setup()
    from megatron.core.num_microbatches_calculator import RampupBatchsizeNumMicroBatchesCalculator

    calculator, batches = RampupBatchsizeNumMicroBatchesCalculator(last, 1, 1, False, 1, start, increment, samples), []
    for _ in range(30):
        calculator.update(sum(batches), True)
        batches.append(calculator.get_current_global_batch_size())
    return batches


@pytest.mark.parametrize("ramp", [(2, 2, 100, 8), (4, 4, 10, 32), (3, 1, 77, 7)], ids=str)
def test_the_batch_grows_and_samples_become_iterations_as_in_megatron(base, ramp):
    batches = on_one_rank(megatrons_batches, *ramp)
    settings = {"rampup_batch_size": ramp[:3], "global_batch_size": ramp[3], "train_iters": None}
    for steps in range(1, 30):
        run = make_run(base(), {"train": settings | {"train_samples": sum(batches[:steps]) + 1}})
        assert run.sizes.after(sum(batches[:steps])).global_batch == batches[steps]
        assert run.with_length(10).train_iters == steps


def test_a_growing_batch_trains_interleaved_as_on_one_rank(base, one_rank):
    outcome = train(base(), RAMP, parallel("Ett|tt|m|L", pp=2))
    assert [row["consumed_samples"] for row in outcome.metrics] == [2, 5, 9]
    assert_same_training(outcome, one_rank(base(), RAMP))


def test_it_resumes_inside_the_ramp_and_warms_up_for_its_share(base, rows, tmp_path):
    settings = {"train": {"train_iters": None, "train_samples": 20}, "optimizer": {"lr_warmup_fraction": 0.5}}
    document = merged(base(), RAMP, settings, parallel("Etttt|mL"))
    command("train", document, into(tmp_path / "whole")).succeeded()
    metrics = read_metrics(tmp_path / "whole")
    assert [row["consumed_samples"] for row in metrics] == [2, 5, 9, 14, 19]
    assert [row["lr"] for row in metrics] == pytest.approx([0, 0.004, 0.008, 0.01, 0.01])
    assert metrics[1]["lm_loss"] == pytest.approx(Reference(base()["model"]["path"]).losses(rows[2:5])[0].item(), 1e-5)
    short = {"train": {"train_samples": 5}, "optimizer": {"lr_decay_iters": 5}}
    command("train", document, short, into(tmp_path / "resumed")).succeeded()
    command("train", document, into(tmp_path / "resumed")).succeeded()
    assert_identical(read_checkpoint(tmp_path / "resumed"), read_checkpoint(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"train": {"train_samples": 9}}, "train.train_samples and train.train_iters both"),
        ({"optimizer": {"lr_warmup_iters": 1, "lr_warmup_fraction": 0.1}}, "both say how long to warm up"),
        ({"train": {"rampup_batch_size": "16 2 100"}}, "start .16. is above train.global_batch_size"),
        ({"train": {"rampup_batch_size": [2, 1, 9], "micro_batch_size": 2}}, "increment is 1, not a multiple of 2"),
        ({"train": {"rampup_batch_size": 4}}, "start, increment, samples"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_contradict_are_refused(base, changes, words):
    with pytest.raises(UserError, match=words):
        make_run(base(), changes)


def test_a_checkpoint_of_weights_alone_exports_and_resumes_with_a_warning(base, tmp_path):
    document = merged(base(), {"train": {"no_save_optim": True, "train_iters": 1}}, into(tmp_path / "a", export=True))
    command("train", document).succeeded()
    assert not [key for key in read_checkpoint(tmp_path / "a") if key.startswith("optimizer.")]
    branch = merged(document, {"model": {"path": str(tmp_path / "a"), "load_optimizer": True}}, into(tmp_path / "b"))
    command("train", branch).assert_refused("train.no_save_optim")
    assert "optimizer starts anew" in command("train", document, {"train": {"train_iters": 2}}).succeeded().err


def test_all_unknown_keys_are_named_at_once(base):
    theirs = {"optimizer": {"lr_warmup_fractoin": 0.1}, "megatron": {"hiden_dropout": 0}, "ddp": {"bucket": 1}}
    named = ["Did you mean optimizer.lr_warmup_fraction", "megatron.hiden_dropout", "ddp.bucket"]
    command("train", base(), theirs).assert_refused(*named)
    ours = {"train": {"train_sample": 1}, "lora": {"drop": 0.1}}
    command("train", base(), theirs, ours, ranks=1).assert_refused(*named, "train.train_samples", "lora.dropout")
