"""An OpenEnv environment, through OpenEnv's own client. Start openenv_server.py, and then:

OPENENV_URL=http://127.0.0.1:8000 python -m algos.grpo --model MODEL \
    --environment examples/agents/openenv_client.py:OpenEnvGame --max_turn_length 16 --max_steps 100

For another server, change the action's `message` and the observation's `text` to the fields that it has.
"""

import os

from openenv.core import GenericEnvClient

URL = os.environ.get("OPENENV_URL")
if not URL:
    raise RuntimeError("Set OPENENV_URL to the address of the OpenEnv server.")


class OpenEnvGame:
    """Each episode has its own session on the server. The methods are async, so they all wait on one event loop."""

    def __init__(self) -> None:
        self.client = GenericEnvClient(base_url=URL)

    async def reset(self, seed: int) -> str:
        await self.client.connect()
        result = await self.client.reset(seed=seed)
        return result.observation["text"]

    async def step(self, text: str) -> tuple[str, float, bool]:
        result = await self.client.step({"message": text})
        return result.observation["text"], result.reward or 0.0, result.done

    async def close(self) -> None:
        await self.client.close()
