"""Every CPU benchmark, each in a process of its own, and the chart that the README shows.

    python -m benchmarks --calibration FILE --evaluation FILE

It takes about an hour on 2 cores, and draws into the --output folder. Each benchmark also runs alone, as
`python -m benchmarks.NAME`.
"""

import json
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

from . import common
from .common import Row

NAMES = (
    "optimizer",
    "other_optimizers",
    "in_backward",
    "sharded_step",
    "linear",
    "forward",
    "decoding",
    "moe",
    "launch",
    "decoding_launch",
    "step_launch",
    "memory",
    "accuracy",
    "defaults",
    "lora",
    "lora_merge",
    "convergence",
    "snapshot",
    "trainer_save",
    "shard",
    "streaming",
    "loading",
    "from_pretrained",
    "sources",
    "tasks",
    "exported",
    "diffusion",
    "diffusion_layers",
)

# The benchmark, the start of its row's name, and the chart's title.
SUBPLOTS = [
    ("optimizer", "Step time / fused fp32 AdamW's", "Optimizer step time\n× fused fp32 AdamW's"),
    ("convergence", "Drift from", "Drift from fp32 AdamW\n× the size of its total update"),
    ("forward", "Forward time / bf16's, 1 ", "Int8 forward time, 1 token\n× bf16's"),
    ("defaults", "SmolLM2-135M KL, QTensorConfig()", "Int8 error with no options\nKL to the float model"),
]


def draw(folder: Path) -> None:
    figure = Figure(figsize=(12, 2.3), layout="constrained")
    for axes, (name, measure, title) in zip(figure.subplots(1, len(SUBPLOTS)), SUBPLOTS, strict=True):
        rows = [Row(*fields) for fields in json.loads((folder / f"{name}.json").read_text())]
        row = next(row for row in rows if row.measure.startswith(measure))
        figures = {"qtensor": row.ours, **row.peers}
        bars = axes.barh(list(figures), list(figures.values()), color=["C0"] + ["0.7"] * len(row.peers))
        axes.bar_label(bars, fmt="%.2g", padding=3)
        axes.set(xlim=(0, 1.25 * max(figures.values())), xticks=[])
        axes.set_title(title, fontsize=10, loc="left")
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"Lower is better. {common.machine()}", fontsize=9)
    figure.savefig(folder / "benchmarks.png", dpi=100)


def main() -> None:
    options = common.parser(__doc__).parse_args()
    for name in NAMES:
        print(f"\n{name}", flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *sys.argv[1:]], check=True)
    draw(options.output)


if __name__ == "__main__":
    main()
