#!/usr/bin/env bash
# Writes text as Megatron's .bin and .idx, then pretrains on them:
#   examples/pretrain_indexed.sh 'data/web/*.jsonl.gz' [section.key=value ...]
set -euo pipefail

config=$(dirname "$0")/../configs/0.8b-indexed.yaml
text=${1:?name a text source}
shift

mcore-qwen35 prepare "$config" "$@" data.train="$text" --output-prefix data/corpus
exec mcore-qwen35 train "$config" "$@"
