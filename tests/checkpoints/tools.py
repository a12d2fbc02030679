import tempfile
from pathlib import Path

from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from algos import DPO, GRPO, ReMax, train
from algos.export import export
from tests import plain, tiny

ALGORITHMS = {
    "grpo": GRPO(beta=0.1, num_generations=3, num_iterations=3, max_completion_length=6),
    "remax": ReMax(beta=0.1, num_generations=2, max_completion_length=6),
    "dpo": DPO(),
}
MOVING = {"sync_ref_model": True, "ref_model_sync_steps": 2}


def weights_in(folder):
    """Of a model or a checkpoint."""
    with tempfile.TemporaryDirectory() as exported:
        if folder.name.startswith("checkpoint"):
            export(folder, folder := Path(exported), merge=True)
        return plain.weights(AutoModelForCausalLM.from_pretrained(folder))


def trained(algorithm, model, folder, **overrides):
    """Seven AdamW steps over two epochs and more, with evaluations and a schedule."""
    settings = {"dataset": tiny.PAIRS, "prompts_per_step": 4, "max_steps": 7, "save_steps": 2, "warmup_steps": 2}
    settings |= {
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "eval_fraction": 0.15,
        "eval_steps": 2,
        "write_report": False,
    }
    settings |= {"reward_funcs": [tiny.spread_reward]} if algorithm.needs_rewards else {}
    return train(algorithm, model=model, output_dir=folder, use_cpu=True, disable_tqdm=True, **settings | overrides)


def outcome(folder):
    """All that a run leaves, but for its times."""
    rows = plain.read_lines(folder / "metrics.jsonl")
    return {
        "weights": {name: x.tolist() for path in folder.glob("*.safetensors") for name, x in load_file(path).items()},
        "metrics": [plain.without_timings(row) for row in rows],
        "samples": [plain.read_lines(path) for path in folder.glob("completions.jsonl")],
    }


def steps_kept(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))
