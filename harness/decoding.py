"""Decodes on real ranks, many settings in one launch."""

import numpy as np

from harness.ranks import on_ranks
from harness.scenarios import merged
from mcore_qwen35.compat.device import start_device
from mcore_qwen35.trainer.config.decoding import resolve_decoding
from mcore_qwen35.trainer.config.loading import validate_config


def make_job(*documents, note=lambda line: None):
    return resolve_decoding(validate_config(merged(*documents)), None, note)


def decode_here(document, prompts, cases):
    """On a rank. A case is keys of `generate:`."""
    from mcore_qwen35.trainer.decoding.passes import start_engine
    from mcore_qwen35.trainer.decoding.scheduler import Request

    engine, found = start_engine(make_job(document), start_device()), []
    requests = [Request(index, 0, np.array(prompt, np.int32)) for index, prompt in enumerate(prompts)]
    for case in cases:
        job = engine.job = make_job(document, {"generate": case})
        found.append(engine.decode(requests, job.drafts, job.section.stop_token_ids or ()))
    return found


def decode(*documents, prompts, cases=({},)):
    """For each case, the generations in the prompts' order."""
    document = merged(*documents)
    by_rank = on_ranks(make_job(document).run.sizes.world, decode_here, document, prompts, cases)
    return [
        sorted((done for held in ranks for done in held), key=lambda done: done.request.index)
        for ranks in zip(*by_rank, strict=True)
    ]
