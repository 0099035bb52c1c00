"""Runs in the peers' environment: reads our weights, and writes the peers' noise, losses and gradients."""

import sys

import torch

from benchmarks.agreement import with_sheeprl, with_torchrl
from benchmarks.agreement.cases import CASES, make_batch
from benchmarks.agreement.translation import Translation


def main(weights_path: str, values_path: str) -> None:
    """Run every case."""
    weights, values = torch.load(weights_path), {}
    for case in CASES:
        torch.manual_seed(0)
        peer = {"sheeprl": with_sheeprl, "torchrl": with_torchrl}[case.peer]
        found = peer.update(case, Translation(case, weights[case.name]), make_batch(case))
        values[case.name] = {name: value.detach() for name, value in found.items()}
    torch.save(values, values_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
