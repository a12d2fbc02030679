"""The commands whose metrics are in stored/curves."""

from tests.released.tools import HERE, assert_none, differences, read_lines, run_command, users_folder

# At its default, Adam's epsilon turns the rounding in a gradient near 0 into a whole step.
_COMMON = "--model model --output_dir run --use_cpu --disable_tqdm --write_report false --max_steps 6"
_COMMON += " --prompts_per_step 3 --learning_rate 0.01 --adam_epsilon 1e-4"
_PAIRS = f"{_COMMON} --dataset pairs.jsonl"
_SAMPLES = f"{_COMMON} --dataset rows.jsonl --num_generations 3 --max_completion_length 8"
_SAMPLES += " --reward_workers 0 --reward_funcs tests.released.plugins.spread"

# With these seeds no random draw is within 7e-6 of giving another token, so another CPU samples the same ones.
COMMANDS = {
    "grpo": f"algos.grpo {_SAMPLES} --beta 0.1 --num_iterations 2 --eval_fraction 0.34 --eval_steps 3 --seed 2",
    "remax": f"algos.remax {_SAMPLES} --beta 0.1 --gamma 0.9 --temperature 0.8 --max_grad_norm 0.1 --seed 4",
    "dpo": f"algos.dpo {_PAIRS} --eval_fraction 0.34 --eval_steps 3 --warmup_steps 2 --weight_decay 0.1",
    "lora": f"algos.grpo {_SAMPLES} --beta 0.1 --lora_r 2 --lr_scheduler_type cosine --seed 1",
    "rloo": f"examples.rloo {_SAMPLES} --seed 6",
    "released_examples": (
        f"tests.released.examples.rloo {_SAMPLES} tests.released.examples.reward.shows_its_work"
        " --rollout tests.released.examples.engine:SecondCopy"
        " --sharding tests.released.examples.sharder:SplitOptimizer"
    ),
}


def run_curve(name):
    """Run one of the commands in the working directory, and return its rows of metrics."""
    run_command(COMMANDS[name])
    return read_lines("run/metrics.jsonl")


def assert_released_curve(name, folder):
    with users_folder(folder):
        found = run_curve(name)
    released = read_lines(HERE / f"stored/curves/{name}.jsonl")
    assert len(found) == len(released)
    assert_none(differences(found, released, "metrics"))
