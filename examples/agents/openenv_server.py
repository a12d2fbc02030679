"""The game of Nim as an OpenEnv server, for openenv_client.py. It listens on 127.0.0.1 alone.

pip install openenv
python examples/agents/openenv_server.py --port 8000
"""

import argparse
import random
import re

import uvicorn
from openenv.core import Action, Environment, Observation, State, create_fastapi_app

MAX_SESSIONS = 1024  # each of a step's episodes holds one, and all of them run at once
RULES = "We take 1, 2 or 3 sticks in turn, and whoever takes the last one wins. Reply with how many you take."


class Move(Action):
    message: str


class Reply(Observation):
    text: str


class Nim(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self) -> None:
        super().__init__()
        self.sticks = 0
        self.moves = 0

    def reset(self, seed: int | None = None, episode_id: str | None = None, **_: object) -> Reply:
        self.sticks = random.Random(seed).choice([5, 6, 7, 9, 10, 11])  # from these, the first player can win
        self.moves = 0
        return Reply(text=f"There are {self.sticks} sticks. {RULES}")

    def step(self, action: Move, timeout_s: float | None = None, **_: object) -> Reply:
        self.moves += 1
        number = re.search(r"\b[123]\b", action.message)
        if not number or int(number[0]) > self.sticks:
            return Reply(text="That is no legal move, so you lose.", reward=-1.0, done=True)
        self.sticks -= int(number[0])
        if not self.sticks:
            return Reply(text="You win.", reward=1.0, done=True)
        taken = self.sticks % 4 or 1  # a multiple of 4 is lost for whoever has to move
        self.sticks -= taken
        return Reply(text=f"I take {taken}, which leaves {self.sticks}.", reward=0.0, done=not self.sticks)

    @property
    def state(self) -> State:
        return State(step_count=self.moves)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    app = create_fastapi_app(Nim, Move, Reply, max_concurrent_envs=MAX_SESSIONS)
    uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port, log_level="warning")
