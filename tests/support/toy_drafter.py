"""A drafter from outside the package: a matrix for each step, over one decoder layer's output."""

from torch import nn

from mcore_qwen35.drafters.protocol import DrafterSettings, DraftWork, StandaloneDrafter
from mcore_qwen35.drafters.registry import register_drafter
from mcore_qwen35.layout.placement import layer_output

HEADS = 2


class ToySettings(DrafterSettings):
    layer: int | None = None


class Toy(StandaloneDrafter):
    name, title, architecture, settings_type, num_steps = "toy", "Toy", "ToyModel", ToySettings, HEADS

    def __init__(self, config, settings, model, where):
        super().__init__(config, settings, model, where)
        self.width, self.target_layers = model.hidden_size, (config["layer"],)
        self.shapes = {f"{head}.weight": (self.width, self.width) for head in range(HEADS)}

    @classmethod
    def new_config(cls, settings, model, text_config):
        return {"architectures": [cls.architecture], "layer": settings.layer}

    def build(self, chunk):
        return nn.ModuleList(nn.Linear(self.width, self.width, bias=False) for _ in range(HEADS))

    def prepare(self, batch):
        return tuple(batch.draft_step(step) for step in range(1, HEADS + 1)), None

    def draft(self, chunk, states, inputs):
        return [head(states[layer_output(*self.target_layers)]) for head in chunk.toy]

    def work(self, sequences, tokens, supervised):
        return DraftWork(2 * self.size * tokens, HEADS * supervised, self.width * tokens)

    def proposer(self, chunk, slots, device):
        raise NotImplementedError("the toy is only trained")


def register_toy():
    register_drafter(Toy)
