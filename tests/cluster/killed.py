"""Saves a state in the second epoch, takes one more batch, and dies with batches in the making."""

import json
import os
import signal
import sys
from pathlib import Path

from tests.cluster import tiny_loader

loader = tiny_loader(sys.argv[1], threads=2, prefetch=4)
for epoch in range(2):
    for step, _ in enumerate(loader):
        if (epoch, step) == (1, 3):
            Path(sys.argv[2]).write_text(json.dumps(loader.state_dict()))
        if (epoch, step) == (1, 4):
            os.kill(os.getpid(), signal.SIGKILL)
