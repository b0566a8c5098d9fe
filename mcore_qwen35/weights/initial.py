"""The weights that a new run starts from."""

from dataclasses import dataclass

from torch import Tensor

from mcore_qwen35.config.run import Run
from mcore_qwen35.weights.boxes import Box, Source
from mcore_qwen35.weights.hugging_face import HuggingFaceWeights
from mcore_qwen35.weights.random_init import RandomWeights
from mcore_qwen35.weights.table import MTP_PREFIX, Naming, weight_table


@dataclass(frozen=True)
class _WithNewHead:
    trunk: Source
    head: Source

    def read_into(self, key: str, box: Box, out: Tensor) -> None:
        (self.head if key.startswith(MTP_PREFIX) else self.trunk).read_into(key, box, out)


def initial_weights(run: Run, std: float, embedding_std: float) -> Source:
    model, section, mtp = run.architecture, run.config.model, run.placement.has_mtp
    table = weight_table(model, Naming.of_config(run.source.config, model.num_layers), mtp)
    random = RandomWeights(table, run.config.train.seed, std, embedding_std, model.num_layers)
    if section.init == "random":
        return random
    loads_head = mtp and section.init_mtp == "pretrained"
    pretrained = HuggingFaceWeights(run.source.weights_folder(), run.source.config, model, loads_head)
    return pretrained if loads_head else _WithNewHead(pretrained, random)
