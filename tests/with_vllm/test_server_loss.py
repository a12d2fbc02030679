"""Real servers are killed in the middle of a batch, and started again."""

import json
import threading
from contextlib import contextmanager
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from algos import GRPO, RunError
from algos.export import export
from rollout.engines.vllm.vllm_server import VllmServer
from tests import plain
from tests.agents.replay import EPISODE_SETTINGS, Chatter
from tests.sharding.layouts import job
from tests.with_vllm.conftest import wait_until


@contextmanager
def taking_orders(folder, **orders):
    """Carry out each of `orders`, in turn, when a rank asks for it by a file. The servers belong to this process."""
    has_ended = threading.Event()

    def obey():
        for name, carry_out in orders.items():
            while not (folder / name).exists():
                if has_ended.wait(0.02):
                    return
            carry_out()
            (folder / f"{name}.done").touch()

    thread = threading.Thread(target=obey)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def ordering(folder, work, **orders):
    """`work`, in which a request gives each order, once the step is logged that is given for it, and waits for it."""

    def with_orders():
        sample = VllmServer.sample

        def sample_after_orders(server, request):
            metrics = folder / "run/metrics.jsonl"
            steps = len(metrics.read_text().splitlines()) if metrics.exists() else 0
            for name, step in orders.items():
                if steps >= step:
                    (folder / name).touch()
                    wait_until((folder / f"{name}.done").exists)
            return sample(server, request)

        with patch.object(VllmServer, "sample", sample_after_orders):
            return work()

    return with_orders


def recording_grpo(path):
    class RecordingGRPO(GRPO):
        def collect(self, step):
            groups = super().collect(step)
            if not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
                with path.open("a") as file:
                    for group in groups:
                        for sample in group.completions:
                            tokens = [group.prompt_ids, sample.ids, sample.mask, sample.sampling_logps]
                            print(json.dumps([step.number, sample.policy_version, *tokens]), file=file)
            return groups

    return RecordingGRPO(num_generations=4)


def assert_sampled_by_their_versions(folder, model_dir, steps, staleness):
    """No step is missing, and each sample has the log-probs of its version's weights, and not those of any other."""
    models = [AutoModelForCausalLM.from_pretrained(model_dir)]
    for step in range(1, steps):
        export(folder / f"run/checkpoint-{step}", folder / f"weights-{step}", merge=True)
        models.append(AutoModelForCausalLM.from_pretrained(folder / f"weights-{step}"))
    samples = plain.read_lines(folder / "samples.jsonl")
    assert [sample[0] for sample in samples] == [step for step in range(1, steps + 1) for _ in range(12)]
    for step, version, prompt, ids, mask, logps in samples:
        assert version == max(0, step - 1 - staleness)
        with torch.no_grad():
            errors = [(plain.logps(model, prompt, ids) - torch.tensor(logps))[mask].abs().max() for model in models]
        assert [index for index, error in enumerate(errors) if error < 1e-3] == [version]


SETTINGS = {"prompts_per_step": 3, "learning_rate": 0.01, "save_steps": 1, "save_total_limit": 99}


def test_a_server_that_is_restarted_within_a_batch_gets_the_adapter_and_serves_again(
    servers, urls, model_dir, tmp_path, caplog
):
    second = servers[1]
    answered = []

    def restart():
        second.kill()
        second.start()
        second.client.wait(400)
        answered.append(second.answered)

    settings = {"vllm_server_base_url": urls, "max_steps": 4, "use_peft": True, **SETTINGS}
    work = job(recording_grpo(tmp_path / "samples.jsonl"), model_dir, tmp_path / "run", **settings)
    with taking_orders(tmp_path, restart=restart):
        ordering(tmp_path, work, restart=2)()
    assert_sampled_by_their_versions(tmp_path, model_dir, steps=4, staleness=0)
    assert second.answered > answered[0]
    [warning] = [
        record.getMessage()
        for record in caplog.records
        if "server at" in record.getMessage() and record.levelname == "WARNING"
    ]
    assert f"{second.url} no longer holds this run's weights" in warning


def test_two_ranks_of_stale_episodes_outlive_each_server_in_turn(two_ranks, servers, urls, model_dir, tmp_path):
    first, second = servers

    def swap():
        """No sync can come between, as a batch's requests wait for this."""
        second.start()
        second.client.wait(400)
        first.kill()

    settings = {"vllm_server_base_url": urls, "max_steps": 7, "max_staleness": 2, **SETTINGS, **EPISODE_SETTINGS}
    settings |= {"environment": Chatter, "reward_funcs": [], "sharding": "fsdp2"}
    work = job(recording_grpo(tmp_path / "samples.jsonl"), model_dir, tmp_path / "run", **settings)
    with taking_orders(tmp_path, kill=second.kill, swap=swap):
        two_ranks(ordering(tmp_path, work, kill=1, swap=3))
    assert first.is_killed
    assert_sampled_by_their_versions(tmp_path, model_dir, steps=7, staleness=2)


def test_all_ranks_stop_with_a_checkpoint_when_the_last_server_dies(two_ranks, shared_servers, model_dir, tmp_path):
    last = next(server for server in shared_servers if not server.is_killed)
    work = job(GRPO(num_generations=2), model_dir, tmp_path / "run", vllm_server_base_url=last.url)
    with taking_orders(tmp_path, kill=last.kill):
        errors = two_ranks.outcomes(ordering(tmp_path, work, kill=2))
    for error in errors:
        assert isinstance(error, RunError)
        assert f"The vLLM server at {last.url} has gone" in str(error)
    assert (tmp_path / "run/checkpoint-2").exists()
