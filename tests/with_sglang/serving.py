"""Starting the test install of SGLang."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from rollout.engines.servers.server_client import ServerClient
from tests.ranks import free_port

SERVE = Path(__file__).parents[2] / ".ci/sglang/serve.sh"
API_KEY = "for-tests"
FLAGS = [
    *("--api-key", API_KEY),
    *("--context-length", "262"),  # the least with which a run can fill the model's 256
    *("--enable-lora", "--lora-backend", "torch_native", "--max-lora-rank", "16", "--lora-target-modules", "all"),
    # Sampling defaults of its own, which must have no effect.
    "--preferred-sampling-params",
    '{"top_k": 1, "min_p": 0.9, "repetition_penalty": 2, "logit_bias": {"50": 9}, "ignore_eos": true, "stop": "e"}',
]
VARIABLES = {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1", "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}


@contextmanager
def serving(model, folder):
    """Gives the server's URL."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    variables = os.environ | VARIABLES | {"TMPDIR": str(folder)}
    with (folder / "log").open("w") as log:
        command = [SERVE, model, str(port), *FLAGS]
        process = subprocess.Popen(command, env=variables, stdout=log, stderr=log, start_new_session=True)
    try:
        for _ in range(400):
            if ServerClient("SGLang", url, 60).is_up("/ready"):
                break
            with suppress(subprocess.TimeoutExpired):
                raise ChildProcessError(f"SGLang has ended with status {process.wait(1)}.")
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print((folder / "log").read_text()[-3000:])
