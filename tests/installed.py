"""A newcomer's first runs, on an installed package. .ci/install.sh runs it in a folder with tiny.py and the README."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import tiny

import algos


def python(arguments, cwd, status=0, program=sys.executable):
    done = subprocess.run([program, *arguments.split()], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


installed = Path(algos.__file__).parents[1]
assert installed.name == "site-packages"
assert all((installed / name / "py.typed").exists() for name in ("algos", "rewards", "rollout", "sharding"))
folder, extras = Path(tempfile.mkdtemp(dir=".")).absolute(), "--with-extras" in sys.argv
tiny.make_model().save_pretrained(folder / "model")
tiny.make_tokenizer().save_pretrained(folder / "model")
(folder / "rows.json").write_text(json.dumps([a | b for a, b in zip(tiny.PAIRS, tiny.QUESTIONS, strict=True)]))
(folder / "rewards.py").write_text("def length(completions):\n    return [len(text) for text in completions]\n")
example = re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1]
(folder / "example.py").write_text(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "model"))

common = "--model model --dataset rows.json --max_steps 2 --use_cpu"
online = f"{common} --reward_funcs rewards.py:length accuracy --max_completion_length 8"
python(f"-m algos.grpo {online}", folder)
python(f"-m algos.remax {online}" + " --load_in_4bit" * extras, folder)
python(f"-m algos.dpo {common}" + " --sharding zero2" * extras, folder)
python("example.py", folder)
assert "right and stopped" in python("-m algos.demo --model model --max_steps 1", folder)
assert len(list(folder.glob("runs/*/report.html"))) == 5

script = Path(sys.executable).with_name("policy-zoo")
assert "evaluate" in python("", folder, program=script)
assert "Did you mean grpo?" in python("gpro", folder, status=2, program=script)
scored = "--reward_funcs rewards.length accuracy --max_completion_length 8 --pass_at 1 4 --output_dir evaluation"
python(f"evaluate --model model --dataset rows.json --use_cpu {scored}", folder, program=script)
assert "pass@4" in json.loads((folder / "evaluation/results.json").read_text())
if not extras:
    assert "[deepspeed]" in python(f"-m algos.dpo {common} --sharding zero2", folder, status=2)
print("The installed package works", "with its extras." if extras else "without extras.")
