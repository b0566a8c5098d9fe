"""The file for --external_plugins, in Megatron's commands and outside them."""

import json
import sys
from types import SimpleNamespace

import pytest

from harness.ranks import RankError
from mcore_qwen35 import UserError
from mcore_qwen35.integrations import MS_SWIFT_PLUGIN
from tests.integrations.host import WITH_SWIFT, on_one_rank

pytestmark = WITH_SWIFT


def load_plugin():
    from swift.arguments import BaseArguments

    args = SimpleNamespace(external_plugins=[str(MS_SWIFT_PLUGIN)], custom_register_path=[])
    BaseArguments._import_external_plugins(args)


def registered_in_inference_and_then_training(broken):
    from mcore_bridge.model.register import MODEL_MAPPING

    stock = dict(MODEL_MAPPING)
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, "swift.megatron")
        patch.setitem(sys.modules, broken, None)
        load_plugin()
    in_inference = stock != MODEL_MAPPING
    load_plugin()
    return in_inference, stock != MODEL_MAPPING


@pytest.mark.parametrize("broken", ["mcore_bridge.model", "mcore_qwen35.integrations"])
def test_it_waits_for_megatron(broken):
    assert on_one_rank(registered_in_inference_and_then_training, broken) == (False, True)


def train_without_mcore_bridge():
    sys.modules["mcore_bridge"] = sys.modules["mcore_bridge.model"] = None
    load_plugin()


def test_training_never_goes_on_without_it():
    with pytest.raises(RankError, match="UserError: mcore-bridge can't be imported"):
        on_one_rank(train_without_mcore_bridge)


def plugins_after_saving(plugins, folder):
    from swift.megatron.arguments import MegatronSftArguments

    load_plugin()
    args = MegatronSftArguments.__new__(MegatronSftArguments)
    args.external_plugins = plugins
    args.save_args(str(folder))
    return args.external_plugins


def test_saved_arguments_name_only_the_other_plugins(tmp_path):
    (tmp_path / "link.py").symlink_to(MS_SWIFT_PLUGIN)
    plugins = [str(MS_SWIFT_PLUGIN), "rewards.py", str(tmp_path / "link.py")]
    assert on_one_rank(plugins_after_saving, plugins, tmp_path) == plugins
    assert json.loads((tmp_path / "args.json").read_text())["external_plugins"] == ["rewards.py"]


def refusal_under_megatron_bridge(options):
    from swift.megatron.arguments import MegatronArguments

    load_plugin()
    sys.modules["megatron.bridge"] = None
    with pytest.raises((UserError, ImportError)) as caught:
        MegatronArguments(bridge_backend="megatron-bridge", pipeline_model_parallel_size=2, **options)
    return str(caught.value)


LAYOUT = "pipeline_model_parallel_layout"
OURS, MS_SWIFT_S = "Use --bridge_backend mcore-bridge", "requires the `megatron-bridge` package"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({LAYOUT: "Et*4|mL", "mtp_num_layers": 1}, OURS),
        ({LAYOUT: "E|tt|ttm|L"}, OURS),
        ({"megatron_extra_kwargs": json.dumps({LAYOUT: "Etttt|mL"})}, OURS),
        ({LAYOUT: "Ettt|tmL", "mtp_num_layers": 1}, MS_SWIFT_S),
        ({LAYOUT: "Etttt|L"}, MS_SWIFT_S),
        ({"mtp_num_layers": 1}, MS_SWIFT_S),
    ],
)
def test_only_split_layouts_are_refused_under_the_other_backend(options, words):
    assert words in on_one_rank(refusal_under_megatron_bridge, options)
