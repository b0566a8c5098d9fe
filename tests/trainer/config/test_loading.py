"""YAML as people type it gives the same run, and a mistake gives a message that says how to mend it."""

import json

import pytest

from harness.tiny import text_config
from mcore_qwen35 import UserError
from mcore_qwen35.model.architecture.language_model import read_architecture
from mcore_qwen35.model.architecture.presets import RELEASES
from mcore_qwen35.trainer.config.loading import load_config
from mcore_qwen35.trainer.config.run import resolve_run

CLEAN = """\
model:
  path: qwen3.5-0.8b
  dtype: bfloat16
parallel:
  pipeline_model_parallel_layout: "Et*12|t*12|mL"
data:
  shuffle: false
train:
  train_iters: 1000
  seed: 10
optimizer:
  lr: 0.0001
  lr_decay_style: inverse-square-root
"""


@pytest.fixture
def resolve(tmp_path):
    def resolve(text=CLEAN, overrides="", ranks=None):
        (tmp_path / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return resolve_run(load_config(tmp_path / "run.yaml", overrides.split()), ranks)

    return resolve


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN.replace("0.0001", '"1.0E-4"'),
        CLEAN.replace("1000", "1_000"),
        CLEAN.replace("1000", "'1_000'"),
        CLEAN.replace("1000", "1e3"),
        CLEAN.replace("seed: 10", "seed: 010"),
        CLEAN.replace("bfloat16", "BF16"),
        CLEAN.replace("bfloat16", "torch.bfloat16"),
        CLEAN.replace("false", '"no"'),
        CLEAN.replace("inverse-square-root", "Inverse_Square_Root"),
        CLEAN.replace('"Et*12|t*12|mL"', "E, t*12 | t * 12 | m, L"),
        CLEAN + "ddp:\nmtp:\n  num_steps:\n",
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(" ", "\xa0"),
    ],
    ids=range(15),
)
def test_other_spellings_give_the_same_run(resolve, typed):
    assert resolve(typed).resolved() == resolve().resolved()


def test_overrides_replace_and_add_keys(resolve):
    run = resolve(
        overrides="optimizer.lr=3e-4 parallel.pipeline_model_parallel_layout=Et*24|m|L output.dir=007 data.shuffle=null"
    )
    assert (run.config.optimizer.lr, run.placement.layout.stages[1:], str(run.output_dir)) == (3e-4, ("m", "L"), "007")
    assert run.config.data.shuffle is True


def test_resolved_config_gives_the_same_run_again(resolve):
    run = resolve(overrides="megatron.recompute_granularity=full")
    assert resolve(json.dumps(run.resolved())).resolved() == run.resolved()


@pytest.mark.parametrize(("batch", "iterations"), [(2, 50), (30, 13), (1, 90)])
def test_epochs_count_what_was_read_at_another_batch_size(resolve, batch, iterations):
    run = resolve(overrides=f"train.train_iters=null train.epochs=2 train.global_batch_size={batch}")
    assert run.with_length(50, iteration=10, consumed=20).train_iters == iterations


MOE = "model.path=qwen3.5-35b-a3b parallel.pipeline_model_parallel_layout=null "


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.train_iter=5", "Unknown key train.train_iter. Did you mean train.train_iters"),
        ("train.lr=5", "Did you mean optimizer.lr"),
        ("trian.seed=5", "Unknown key trian. Did you mean train"),
        ("seed=5", "Write section.key=value. Did you mean train.seed"),
        ("train.train_iters=2.5", "train.train_iters is 2.5"),
        ("train.train_iters=yes", "it must be a number"),
        ("optimizer.lr=.nan", "optimizer.lr is nan"),
        ("optimizer.min_lr=1", "above optimizer.lr"),
        ("optimizer.lr_decay_style=WSD", "needs optimizer.lr_wsd_decay_iters"),
        ("model.dtype=fp16", "supported values are 'bfloat16' or 'float32'"),
        ("model.path=qwen3.5-0.9b", "Did you mean qwen3.5-0.8b"),
        ("model.path=/no/such/folder", "/no/such/folder is no file, folder, Hub id or preset"),
        ("mtp.num_steps=17", "less than or equal to 16"),
        ("mtp.step_weights=[1,2]", "a weight for each of the 1 mtp.num_steps"),
        ("generate.top_p=0", "greater than 0"),
        ("mtp.num_steps=0", "holds m"),
        ("train.trainable=eagle", "supported values are 'all', 'mtp', 'lora'"),
        ("train.trainable=mtp mtp.num_steps=0 parallel.pipeline_model_parallel_layout=null", "Nothing would train"),
        ("train.trainable=mtp mtp.loss_scaling_factor=0", "Nothing would train"),
        ("train.trainable=lora model.init=pretrained model.init_mtp=random", "weights would stay random"),
        ("train.trainable=lora lora.targets=experts", "names nothing"),
        ("optimizer.lr_decay_style=WSD optimizer.lr_wsd_decay_iters=2000", "the schedule has 1000 iterations"),
        ("optimizer.learning_rate=1", "Did you mean optimizer.lr"),
        ("lora.rank=8", "would have no effect"),
        ("train.epochs=2", "Give one"),
        ("parallel.virtual_pipeline_model_parallel_size=2", "follows from parallel.pipeline_model_parallel_layout"),
        ("megatron.tensor_model_parallel_size=2", "set by parallel.tensor_model_parallel_size"),
        ("megatron.mtp_loss_scaling_factor=2", "set by mtp.loss_scaling_factor"),
        ("optimizer.bf16=true", "set by model.dtype"),
        ("megatron.num_layers=2", "would contradict the model"),
        ("megatron.moe_router_score_function=sigmoid", "would contradict the model"),
        ("megatron.calculate_per_token_loss=true", "the losses and gradients depend on it"),
        ("cluster.world_size=8", r"8, not a multiple of 3 \(PP 3 .* 6 or 9"),
        ("cluster.world_size=9", r"global_batch_size is 16, not a multiple of 3 .* 15 or 18"),
        ("parallel.tensor_model_parallel_size=3", "3 does not divide the model's 8 attention heads. .* 2 or 4"),
        (
            "parallel.tensor_model_parallel_size=4 parallel.context_parallel_size=4",
            "times TP 4 does not divide .* Nearest valid: 2",
        ),
        ("parallel.context_parallel_size=4 data.seq_length=1001", "1001, not a multiple of 4 .* 1000 or 1004"),
        ("parallel.expert_model_parallel_size=2", "dense"),
        (MOE + "parallel.expert_model_parallel_size=24", "256 experts. .* 16 or 32"),
        (
            MOE + "parallel.tensor_model_parallel_size=2 parallel.sequence_parallel=false",
            "need parallel.sequence_parallel",
        ),
        (
            "parallel.pipeline_model_parallel_size=2 parallel.pipeline_model_parallel_layout=Et*24||m|L "
            "train.global_batch_size=1",
            "at least 2",
        ),
    ],
    ids=lambda value: value[:40],
)
def test_mistake_is_named_with_its_remedy(resolve, overrides, message):
    with pytest.raises(UserError, match=message):
        resolve(overrides=overrides)


def test_launched_ranks_must_fit_the_config(resolve):
    assert resolve(ranks=6).sizes.dp == 2
    with pytest.raises(UserError, match="world size is 4.* 3 or 6"):
        resolve(ranks=4)
    with pytest.raises(UserError, match="cluster.world_size is 3, but 6 ranks were launched"):
        resolve(overrides="cluster.world_size=3", ranks=6)


BOMB = "a: &a [1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"{new}: &{new} [{','.join(['*' + old] * 9)}]\n" for old, new in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "train:\n  seed: 2\n", "line 14: not valid YAML: train is given twice"),
        (CLEAN.replace("  seed", "\tseed"), "Indent with spaces"),
        ("", "expected sections"),
        ("data: {}", "model.path is missing"),
        ("model: qwen3.5-0.8b", "must be a section"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (b"model:\n  path: caf\xe9", "Save it as UTF-8"),
        (BOMB, "limit of 100000 values"),
        ("#" * 2**21, "limit of 1 MiB"),
    ],
    ids=range(9),
)
def test_broken_file(resolve, text, message):
    with pytest.raises(UserError, match=message):
        resolve(text)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "model_type is 'llama'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_experts": "many"}, "num_experts is 'many'"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ({"rope_scaling": {"type": "llama3"}}, "rope_type is 'llama3'"),
        ({"rope_scaling": {"type": "yarn"}}, "factor is missing"),
        ({"num_hidden_layers": 10**9}, "limit of 1024"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types is 'sliding_attention'"),
    ],
    ids=str,
)
def test_model_that_we_would_compute_wrongly_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        read_architecture(text_config() | changes, "config.json")


@pytest.mark.parametrize("name", RELEASES)
def test_preset_is_the_released_architecture(shared_data, name):
    released = json.loads(
        min((shared_data / "configs").glob(f"{name}*.json"), key=lambda path: len(path.name)).read_text()
    )
    assert read_architecture(RELEASES[name], name) == read_architecture(released, name)
