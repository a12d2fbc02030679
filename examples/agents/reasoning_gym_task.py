"""A task of reasoning-gym, which makes the questions and scores the answers. A wrong answer gets a second try.

pip install reasoning-gym
python -m algos.grpo --model MODEL --environment examples/agents/reasoning_gym_task.py:ReasoningGymTask \
    --max_turn_length 128 --max_completion_length 512 --max_steps 100
"""

import reasoning_gym
from reasoning_gym.utils import extract_answer

# Any other task's name and settings work here too. A question is made from its index when it is asked for.
TASK = reasoning_gym.create_dataset("chain_sum", seed=0, size=2**31, max_terms=3, max_digits=2)
INSTRUCTION = "Put your answer between <answer> and </answer>."
SECOND_TRY_WEIGHT = 0.5


class ReasoningGymTask:
    def reset(self, seed: int) -> str:
        self.entry = TASK[seed]
        self.is_second_try = False
        return f"{self.entry['question']}\n{INSTRUCTION}"

    def step(self, text: str) -> tuple[str, float, bool]:
        score = TASK.score_answer(extract_answer(text), self.entry)  # from 0 to 1
        if self.is_second_try:
            return "", SECOND_TRY_WEIGHT * score, True
        if score == 1:
            return "", score, True
        self.is_second_try = True
        return f"That is not right. Try once more. {INSTRUCTION}", 0.0, False
