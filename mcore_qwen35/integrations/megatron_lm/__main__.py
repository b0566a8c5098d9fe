"""Takes the place of `pretrain_gpt.py`."""

import os
import sys

import torch.distributed as dist

from mcore_qwen35 import UserError, setup


def main() -> None:
    try:
        setup()
        from mcore_qwen35.compat.megatron_lm import require_training_package

        require_training_package()
        from mcore_qwen35.integrations.megatron_lm.training import train

        train(sys.argv[1:])
    except UserError as error:
        # Every rank finds the same mistake in the flags. A later one may show on one rank alone.
        if dist.is_initialized() or os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(error.exit_status)  # An orderly exit would wait for the other ranks.


if __name__ == "__main__":
    main()
