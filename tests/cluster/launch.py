"""`launch.py FOLDER PLAN` runs worker.py under torchrun, for each number of ranks in the plan.

The ranks are forked, so that the slow imports are made once for them all.
"""

import json
import sys
from importlib import import_module
from pathlib import Path

from torch.distributed import run

from tests.cluster import tiny_loader

for module in ("dali_pipes.adapters.huggingface", "tests.cluster.models"):
    import_module(module)

folder, plan = sys.argv[1:]
with tiny_loader(Path(folder, "clips")) as loader:  # loads the kernel
    next(iter(loader))
options = ["--standalone", "--local-addr=127.0.0.1", "--start-method=fork", "--run-path"]
for size, checks in json.loads(plan).items():
    worker = str(Path(__file__).with_name("worker.py"))
    run.main([*options, f"--nproc-per-node={size}", worker, folder, *checks])
