"""KTO and RLOO look at the whole step before an update. Neither the layout nor a resume changes their result."""

from dataclasses import fields

import pytest
import torch

from algos import KTO, RLOO
from algos.config.flag_schema import FlagSchema
from algos.config.trl_flags import TRL_ONLY_FLAGS
from tests import tiny
from tests.checkpoints.tools import outcome, trained

pytestmark = pytest.mark.filterwarnings("ignore:.*rows are desirable")

MIXTURE = [{"path": tiny.PAIRS[:2], "weight": 2}, {"path": tiny.PAIRS[2:], "weight": 0.75}]
ALGORITHMS = {
    "kto": KTO(desirable_weight=1.5),
    "rloo": RLOO(num_generations=3, num_iterations=2, normalize_advantages=True, max_completion_length=6),
}


@pytest.mark.parametrize(
    ("name", "sharding", "lora"),
    [("kto", "fsdp2", True), ("kto", "zero3", False), ("rloo", "fsdp2", False), ("rloo", "zero3", True)],
)
def test_two_ranks_give_one_processs_result(alone, on_ranks, saved_model, name, sharding, lora):
    settings = {"dataset": None, "datasets": MIXTURE, "test_split_size": 0.2, "use_peft": lora, "max_steps": 2}
    settings |= {
        "ref_model": saved_model(initializer_range=0.4),
        "max_tokens_per_microbatch": 150,
    }  # so the KL is not 0
    expected = alone(ALGORITHMS[name], **settings)
    found = on_ranks(ALGORITHMS[name], sharding=sharding, **settings)
    assert [rank["policy"] for rank in found.held] == pytest.approx([0.5, 0.5], abs=0.01)
    assert all(row["kl"] > 0.1 for row in found.metrics if "loss" in row)

    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=1e-5)
    for row, expected_row in zip(found.metrics, expected.metrics, strict=True):
        assert row == pytest.approx(expected_row, rel=1e-3, abs=1e-4)
    for sample, expected_sample in zip(found.samples or [], expected.samples or [], strict=True):
        # An advantage has the KL in it, and so its rounding.
        assert sample == expected_sample | {"advantage": pytest.approx(expected_sample["advantage"], abs=1e-4)}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_resume_on_a_mixture_is_exact(model_dir, tmp_path, name):
    settings = {"dataset": None, "datasets": MIXTURE, "save_steps": 3, "max_steps": 6, "eval_steps": 6}
    trained(ALGORITHMS[name], model_dir, tmp_path / "whole", write_report=True, **settings)
    start = tmp_path / "whole/checkpoint-3"
    trained(ALGORITHMS[name], model_dir, tmp_path / "resumed", resume_from_checkpoint=start, **settings)
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")
    assert "<svg" in (tmp_path / "whole/report.html").read_text()


@pytest.mark.parametrize("algorithm", [KTO, RLOO])
def test_trls_flags_are_known_and_have_trls_defaults(algorithm):
    trl = pytest.importorskip("trl")
    classes = (getattr(trl, f"{algorithm.__name__}Config"), trl.DatasetMixtureConfig)
    theirs = {item.name: item.default for cls in classes for item in fields(cls) if item.init}
    flags = [item for group in FlagSchema(algorithm, {}).flags_by_owner.values() for item in group]
    ours = {name: item.default for item in flags for name in (item.name, item.alias)}
    assert theirs.keys() - ours.keys() - TRL_ONLY_FLAGS == set()
    shared = {item.name for item in fields(algorithm)} & theirs.keys() - {"min_p"} | {"learning_rate"}
    assert {name: ours[name] for name in shared} == {name: theirs[name] for name in shared}
