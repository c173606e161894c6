#!/bin/bash
# Run this on both nodes, from the repository's root: with NODE 0 on the host FIRST, 1 on the other.
# Both must see VIDEOS and CHECKPOINT. PROCESSES is one for each GPU unless set.
#
#     examples/two_nodes.sh NODE FIRST VIDEOS CHECKPOINT [EPOCHS]
set -euo pipefail

exec torchrun --nnodes 2 --nproc-per-node "${PROCESSES:-gpu}" \
    --node-rank "$1" --master-addr "$2" --master-port "${PORT:-29500}" \
    examples/train_distributed.py "${@:3}"
