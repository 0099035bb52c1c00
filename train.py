"""Train with RL Zoo's flags and YAML: ``python train.py --env dm_control/walker-walk-v0``."""

import sys

from sb3_dreamer.zoo.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    main()
