"""transformers' side of a host's training steps, with torch's Adam. It works with every release of transformers."""

import torch
import torch.nn.functional as F

from harness import tiny
from mcore_qwen35.planner.gpu_check.reference import WholeModel, run_head

# With a tiny epsilon, Adam turns the rounding noise in a near-zero gradient into a whole step.
LR, EPSILON, BETAS = 1e-2, 1e-2, (0.8, 0.95)
# Options for a model that trains several steps. GDN's norm magnifies the rounding in a random model's small outputs.
STEADY = {"rms_norm_eps": 1e-3}


class ReferenceRun:
    """The model of `tiny.text_config(**options)`, with the weights of `tiny.random_tensors`."""

    def __init__(self, **options):
        config = tiny.text_config(**options)
        self.model = WholeModel(config, torch.float32)
        if config["tie_word_embeddings"]:
            self.model.lm_head.weight = self.model.model.embed_tokens.weight
        tensors = tiny.random_tensors(config)
        for name, parameter in self.model.named_parameters():
            parameter.data.copy_(tensors[name])
        self.optimizer = torch.optim.Adam(self.model.parameters(), LR, BETAS, EPSILON)

    def hidden(self, ids):
        return self.model.model(ids[None], use_cache=False).last_hidden_state[0]

    def logits(self, ids):
        return self.model.lm_head(self.hidden(ids))

    def head_losses(self, ids, labels, detach=False):
        """The head's loss for `labels[1:]`, where `labels[t]` is the token that position t predicts, or -100."""
        hidden = self.hidden(ids)[None]
        embeddings = self.model.model.embed_tokens(ids[None])
        weight = self.model.lm_head.weight
        if detach:
            hidden, embeddings, weight = hidden.detach(), embeddings.detach(), weight.detach()
        drafted = run_head(self.model.mtp, hidden, embeddings)[0]
        return F.cross_entropy(drafted @ weight.T, labels[1:], reduction="none")

    def step(self, loss, clip=None):
        """With `clip`, the trunk and the head are each clipped to that norm. Returns the trunk's norm."""
        self.optimizer.zero_grad()
        loss.backward()
        head = set(self.model.mtp.parameters())
        trunk = [parameter for parameter in self.model.parameters() if parameter not in head]
        norm, _ = (torch.nn.utils.clip_grad_norm_(part, clip or torch.inf) for part in (trunk, head))
        self.optimizer.step()
        return float(norm)

    def weights(self):
        return {name: parameter.detach().clone() for name, parameter in self.model.named_parameters()}
