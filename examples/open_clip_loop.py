"""open_clip's own trainer, with all its flags, fed by `ImageTextLoader`.

python examples/open_clip_loop.py --model ViT-B-32 --train-data train.tsv --val-data val.tsv
torchrun --nproc-per-node 8 examples/open_clip_loop.py --train-data 'shards/{0000..0999}.tar' ...
"""

import sys

from open_clip_train import main as trainer

from dali_pipes.adapters.open_clip import get_data

if __name__ == "__main__":
    trainer.get_data = get_data
    trainer.main(sys.argv[1:])
