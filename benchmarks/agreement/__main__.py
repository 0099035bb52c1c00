"""Compare dreamer-v1, dreamer-v2 and dreamer-v3 with TorchRL and SheepRL: the same weights, batch and noise.

The peers are installed from PyPI into an environment of their own. --keep also replaces the values that the tests use.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.agreement import ours
from benchmarks.agreement.cases import CASES
from benchmarks.speed import PEERS, install_peers
from benchmarks.tables import ROOT, command_line, markdown, publish

HEADER = ["Preset", "Peer", "Observes", "Actions", "Losses", "Worst", "Gradient tensors", "Worst"]
NAMES = {"sheeprl": "SheepRL", "torchrl": "TorchRL"}


def main() -> None:
    """Run the command."""
    parser = command_line(__doc__)
    parser.add_argument("--peers", type=Path, default=ROOT / ".venv-peers", help="the peers' environment")
    options = parser.parse_args()
    install_peers(peers := options.peers.resolve())
    agents = {case.name: ours.make_agent(case) for case in CASES}
    with tempfile.TemporaryDirectory() as folder:
        weights, values = Path(folder, "weights.pt"), Path(folder, "values.pt")
        torch.save({name: dict(agent.policy.named_parameters()) for name, agent in agents.items()}, weights)
        python = peers / "bin" / "python"
        subprocess.run([python, "-m", "benchmarks.agreement.peers", weights, values], cwd=ROOT, check=True)
        theirs = torch.load(values)
    rows, failures = [], []
    for case in CASES:
        found = ours.differences(
            ours.losses_and_gradients(agents[case.name], case, theirs[case.name]), theirs[case.name]
        )
        failures += [f"{case.name}: {name} differs by {d:.1e}" for name, d in found.items() if d > ours.TOLERANCE]
        row = [f"`dreamer-v{case.version}`", f"{NAMES[case.peer]} {PEERS[case.peer]}", " and ".join(case.observes)]
        row.append("discrete" if case.discrete else "continuous")
        for kind in ("loss/", "gradient/"):
            sizes = [size for name, size in found.items() if name.startswith(kind)]
            row += [str(len(sizes)), f"{max(sizes):.0e}"]
        rows.append(row)
    if options.keep and not failures:
        ours.keep(theirs)
    sys.argv[0] = "agreement"  # the name that is printed with the table
    publish("agreement", markdown(HEADER, rows), options.keep and not failures)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
