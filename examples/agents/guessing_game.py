"""An environment: the model looks for a number, and is told after each guess whether it is higher or lower.

python -m algos.grpo --model MODEL --environment examples/agents/guessing_game.py:GuessingGame \
    --max_turn_length 16 --max_steps 100

It needs no data set. The rows are then {"seed": 0}, {"seed": 1} and so on, and a group's episodes share one.
"""

import random
import re

HIGHEST = 20
GUESSES = 5  # enough for a binary search


class GuessingGame:
    def reset(self, seed: int) -> str:
        """Gets those of the row's columns that it names, and returns the first user turn."""
        self.secret = random.Random(seed).randint(1, HIGHEST)
        self.guesses = 0
        return f"Guess my number from 1 to {HIGHEST}. You have {GUESSES} guesses. Reply with one number."

    def step(self, text: str) -> tuple[str, float, bool]:
        """Gets the assistant's turn, and returns the next user turn, a reward, and whether the episode is over."""
        self.guesses += 1
        is_last = self.guesses == GUESSES
        numbers = re.findall(r"\b[0-9]{1,9}\b", text)
        if len(numbers) != 1:
            return "Reply with one number.", -0.1, is_last
        guess = int(numbers[0])
        if guess == self.secret:
            return "Right!", 1.0, True
        return f"It is {'higher' if self.secret > guess else 'lower'} than {guess}.", 0.0, is_last
