#!/usr/bin/env bash
# Distils a student in two processes, then proves its export and holds it to its teacher.
#   pip install accelerate
#   run.sh distilbert/distilbert-base-uncased-finetuned-sst-2-english train.jsonl dev.jsonl
# Further arguments go to distil.py. MARGIN is the share of the teacher's accuracy to keep.
set -euo pipefail
teacher=$1 train=$2 dev=$3
shift 3
torchrun --nproc-per-node 2 --standalone --local-addr 127.0.0.1 \
  "$(dirname "$0")/distil.py" "$teacher" "$train" student "$@"
tritonproof check ./student --teacher "$teacher" --data "$dev" --margin "${MARGIN:-0.95}"
