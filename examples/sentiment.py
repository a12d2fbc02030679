"""GRPO makes distilgpt2's film reviews more positive, as judged by a sentiment classifier. It takes minutes on a CPU.

python examples/sentiment.py
"""

import random

from algos import GRPO, train

SUBJECTS = [
    "film",
    "movie",
    "story",
    "script",
    "acting",
    "ending",
    "music",
    "cast",
    "plot",
    "sequel",
    "dialogue",
    "show",
]
OPENINGS = ["The {} was", "I thought the {}", "Honestly, this {}", "In the end, the {}", "My friends said the {}"]

if __name__ == "__main__":
    rows = [{"prompt": opening.format(subject)} for subject in SUBJECTS for opening in OPENINGS]
    random.Random(0).shuffle(rows)
    result = train(
        GRPO(beta=0.1, max_completion_length=16),
        model="distilbert/distilgpt2",
        reward_funcs=["distilbert/distilbert-base-uncased-finetuned-sst-2-english"],
        dataset=rows[16:],
        eval_dataset=rows[:16],
        prompts_per_step=4,
        learning_rate=3e-5,
        max_steps=25,
    )
    before, after = (row["eval_reward"] for row in result.metrics if "eval_reward" in row)
    kl = [row["kl"] for row in result.metrics if "kl" in row]
    print(f"Held-out probability of POSITIVE: before {before:.3f}, after {after:.3f}")
    print(f"KL from the start, for each token: {kl[0]:.3f} in the first step, {sum(kl[-5:]) / 5:.3f} in the last five")
