"""Running the examples at tiny size."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests import tiny

EXAMPLES = Path(__file__).parents[1] / "examples"


def tiny_size(model_dir, folder, pairs=False):
    """Flags for a tiny model, and for rows that are shaped like those of the recipes' data sets."""

    def dialogue(row, side):
        return [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]

    rows = [{"question": row["prompt"], "answer": f"Add them.\n#### {row['answer']}"} for row in tiny.QUESTIONS]
    if pairs:
        rows = [{side: dialogue(row, side) for side in ("chosen", "rejected")} for row in tiny.PAIRS]
    data = folder / "data" / ("" if pairs else "main")
    data.mkdir(parents=True)
    for split, part in (("train", rows[:4]), ("test", rows[4:])):
        (data / f"{split}.json").write_text(json.dumps(part))
    flags = f"--model {model_dir} --dataset {folder}/data --output_dir {folder}/run --max_steps 2 --use_cpu"
    return flags.split() + ([] if pairs else ["--max_completion_length", "6"])


def launch(script, flags, **variables):
    own = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
    inherited = {name: x for name, x in os.environ.items() if name != "VLLM_ENABLE_V1_MULTIPROCESSING"}
    return subprocess.Popen([EXAMPLES / "launch" / script, *flags], env=inherited | own | variables)
