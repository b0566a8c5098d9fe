"""transformers' Qwen3.5 and MtpModel, as the reference that we didn't write."""

import functools

import pytest
import torch
import torch.nn.functional as F

_HEAD_NAMES = {
    "layers.0.enorm": "mtp.pre_fc_norm_embedding",
    "layers.0.hnorm": "mtp.pre_fc_norm_hidden",
    "layers.0.eh_proj": "mtp.fc",
    "layers.0.post_norm": "mtp.norm",
    "layers.0.mtp_block": "mtp.layers.0",
}


class Reference:
    def __init__(self, folder, dtype=torch.float32, **options):
        pytest.importorskip("transformers", minversion="5.20", reason="the head's reference needs transformers 5.20")
        from transformers import AutoModelForCausalLM
        from transformers.modeling_layers import MtpModel

        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
        config, layers = self.model.config.get_text_config(), self.model.model.layers
        config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]
        # MtpModel takes its norm class from the model's last layer, and a GDN layer's first norm is the gated one.
        last, layers[-1] = layers[-1], layers[config.layer_types.index("full_attention")]
        self.head = MtpModel.from_pretrained(self.model)
        layers[-1] = last

    def to(self, device):
        self.model.to(device)
        self.head.to(device)

    def named_parameters(self):
        named = dict(self.model.named_parameters())
        for name, parameter in self.head.named_parameters():
            for theirs, ours in _HEAD_NAMES.items():
                if name.startswith(theirs):
                    named[name.replace(theirs, ours)] = parameter
        return named

    def states(self, ids):
        """[batch, seq, hidden] of the model, and [batch, seq - 1, hidden] of the head."""
        hidden = self.model.model(ids, use_cache=False).last_hidden_state
        if ids.shape[1] == 1:
            return hidden, hidden[:, :0]
        positions = torch.arange(ids.shape[1] - 1, device=ids.device).expand(len(ids), -1)
        return hidden, self.head.forward_layer(0, hidden[:, :-1], positions, None, input_ids=ids[:, 1:])

    def logits(self, ids):
        return tuple(map(self.model.lm_head, self.states(ids)))

    def last_draft(self, hidden, next_ids):
        """The head's output in the last row of its cache, whose rows pair `hidden` [n, hidden] with `next_ids` [n]."""
        positions = torch.arange(len(hidden))[None]
        return self.head.forward_layer(0, hidden[None], positions, None, input_ids=next_ids[None])[0, -1:]

    def served_logits(self, ids, steps):
        """The model's [seq, vocabulary], and for each step the rows whose next tokens `ids` holds.

        A row at a time, as vLLM drafts: each later step appends one row, from the step before's output.
        """
        hidden, drafted = self.model.model(ids[None], use_cache=False).last_hidden_state[0], [[] for _ in range(steps)]
        for row in range(len(ids) - 1):
            cached = hidden[: row + 1]
            for step in range(min(steps, len(ids) - 1 - row)):
                drafted[step].append(self.last_draft(cached, ids[1 : len(cached) + 1]))
                cached = torch.cat([cached, drafted[step][-1]])
        return [self.model.lm_head(torch.cat([hidden[:0], *rows])) for rows in ([hidden], *drafted)]

    @torch.no_grad()
    def greedy(self, prompt, max_new_tokens, stop_tokens):
        ids = torch.tensor([prompt])
        options = {"max_new_tokens": max_new_tokens, "eos_token_id": stop_tokens, "pad_token_id": 0, "do_sample": False}
        return self.model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()

    @torch.no_grad()
    def accepted_in_each_round(self, prompt, continuation, length, most_drafts):
        """vLLM's drafting, replayed for 0, 1, ... drafts until `length` tokens of the greedy continuation are out."""
        ids = torch.tensor(prompt + continuation)
        hidden = self.model.model(ids[None], use_cache=False).last_hidden_state[0]

        @functools.cache
        def right_in_a_row(known):
            cached = hidden[: known - 1]
            for step in range(most_drafts):
                cached = torch.cat([cached, self.last_draft(cached, ids[1 : known + step])])
                if self.model.lm_head(cached[-1]).argmax() != ids[known + step]:
                    return step
            return most_drafts

        by_drafts = [[] for _ in range(most_drafts + 1)]
        for drafts, rounds in enumerate(by_drafts):
            while drafts and (out := 1 + len(rounds) + sum(rounds)) < length:
                rounds.append(min(drafts, right_in_a_row(len(prompt) + out)))
        return by_drafts

    def losses(self, rows):
        """Each row is run by itself, with no padding or packing. Both losses are means over all rows' targets."""
        sums, counts = [0, 0], [0, 0]
        for row in rows:
            ids, labels = (
                torch.tensor(row.get(name, row["input_ids"]), device=self.model.device)
                for name in ("input_ids", "labels")
            )
            for index, logits in enumerate(self.logits(ids[None])):
                targets = labels[index + 1 :]
                sums[index] += F.cross_entropy(logits[0, : len(targets)].float(), targets, reduction="sum")
                counts[index] += int((targets != -100).sum())
        return sums[0] / counts[0], sums[1] / counts[1]

    def gradients(self, rows, mtp_factor):
        lm_loss, mtp_loss = self.losses(rows)
        named = self.named_parameters()
        gradients = torch.autograd.grad(lm_loss + mtp_factor * mtp_loss, list(named.values()))
        return lm_loss.item(), mtp_loss.item(), dict(zip(named, gradients, strict=True))
