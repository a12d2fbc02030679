"""Settings that are mistyped, or that come from TRL."""

import re
import warnings
from dataclasses import dataclass, fields
from importlib import import_module

import pytest

from algos import DPO, GRPO, KTO, RLOO, SFT, Distill, RewardModel, UserError, flag, losses
from algos.config.command_line import parse
from algos.config.flag_schema import FlagSchema
from algos.config.resolution import check_settings
from algos.config.trl_flags import NO_EFFECT, TRL_ONLY_FLAGS
from docs import generate_reference
from sharding import Flag
from tests import tiny


def test_a_mistyped_flag_or_key_is_refused_with_the_nearest_name_and_a_lora_flag_switches_lora_on(run, tmp_path):
    (tmp_path / "run.yaml").write_text("num_generatons: 4\n")
    for arguments in (["--num-generatons", "4"], ["--config", str(tmp_path / "run.yaml")]):
        with pytest.raises(UserError, match="Did you mean num_generations"):
            parse(GRPO, arguments)
    assert '"r": 8' in (run(DPO(), lora_r=8).output_dir / "adapter_config.json").read_text()


@pytest.mark.parametrize("algorithm", [GRPO, DPO, SFT, KTO, RLOO, Distill, RewardModel])
def test_each_of_trls_flags_is_known(algorithm):
    import trl as peer

    name = {Distill: "Distillation", RewardModel: "Reward"}.get(algorithm, algorithm.__name__)
    classes = (getattr(peer, f"{name}Config"), peer.ModelConfig, peer.ScriptArguments)
    theirs = {item.name for cls in classes for item in fields(cls) if item.init}
    flags = FlagSchema(algorithm, {}).flags_by_owner.values()
    ours = {name for group in flags for item in group for name in (item.name, item.alias)}
    assert theirs - ours - TRL_ONLY_FLAGS == set()
    assert ours & TRL_ONLY_FLAGS <= {item.name for item in fields(algorithm)}  # which other algorithms refuse


@pytest.fixture(scope="module")
def table():
    """The rows of the table in from-trl.md, as (flag, commands, kind, note)."""
    page = generate_reference.from_trl_page().partition("## Keys of other")[0]
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \| (same|translated|no effect|refused) \| (.*)\|$", page, re.MULTILINE)
    assert len(rows) > 200
    return rows


def test_the_table_has_every_flag_of_trls_scripts_and_few_are_refused(table):
    for trainer, (algorithm, script) in generate_reference.TRL_TRAINERS.items():
        parser = import_module(f"trl.scripts.{script}").make_parser()
        command = algorithm.__module__.rpartition(".")[2]
        listed = {name for name, commands, _, _ in table if commands == "all" or command in commands.split(", ")}
        assert listed == {action.dest for action in parser._actions} - {"help"}, trainer
    refused = {name: note for name, _, kind, note in table if kind == "refused"}
    assert len(refused) <= 15
    assert all(len(note) > 30 and "another algorithm" not in note for note in refused.values())


def test_a_flag_that_the_table_calls_the_same_takes_all_of_trls_choices(table):
    same = {name for name, _, kind, _ in table if kind == "same"}
    checked = set()
    for algorithm, script in generate_reference.TRL_TRAINERS.values():
        for action in import_module(f"trl.scripts.{script}").make_parser()._actions:
            if action.dest not in same:
                continue
            for choice in action.choices or []:
                try:
                    check_settings(algorithm, parse(algorithm, [f"--{action.dest}", str(choice)]))
                except UserError as error:
                    assert f"--{action.dest} must be" not in str(error)
                checked.add(action.dest)
    assert {"eval_strategy", "save_strategy", "truncation_mode"} <= checked


def test_a_flag_that_the_table_says_has_no_effect_is_accepted_with_a_word():
    for name in NO_EFFECT:
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert parse(GRPO, [f"--{name}", "7"]) == {}
        assert [name in str(warning.message) for warning in caught] == [True]


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_each_flag_of_trls_simpo_and_orpo_is_known():
    from trl.experimental.cpo import CPOConfig
    from trl.experimental.orpo import ORPOConfig

    schema = FlagSchema(DPO, {})
    theirs = {item.name for cls in (CPOConfig, ORPOConfig) for item in fields(cls) if item.init}
    unknown = {name for name in theirs - TRL_ONLY_FLAGS if not schema.knows(name)}
    assert unknown == {"max_completion_length"}  # which is for encoder-decoder models


@pytest.mark.parametrize(
    ("algorithm", "base", "table"),
    [
        (GRPO, losses.PolicyLossFlags, losses.POLICY_LOSSES),
        (DPO, losses.PreferenceLossFlags, losses.PREFERENCE_LOSSES),
    ],
)
def test_the_losses_flags_have_trls_defaults_and_each_loss_type_is_in_its_table(algorithm, base, table):
    import trl as peer

    theirs = {item.name: item.default for item in fields(getattr(peer, f"{algorithm.__name__}Config"))}
    ours = {item.name: item for item in Flag.of_fields(base)}
    assert set(ours.pop("loss_type").choices) == set(table)
    for name in ("simpo_gamma", "alpha"):  # TRL has them in another trainer
        ours.pop(name, None)
    assert {name: item.default for name, item in ours.items()} == {name: theirs[name] for name in ours}


@pytest.mark.parametrize(
    ("algorithm", "flags", "message"),
    [
        (GRPO, "--ld_alpha 0.5", "another algorithm"),
        (GRPO, "--off_policy_mask_threshold 0", "above 0"),
        (DPO, "--entropy_coef 0.1", "another algorithm"),
        (DPO, "--cpo_alpha 1", "--loss_type simpo"),
        (DPO, "--loss_type exo_pair", "--label_smoothing 1e-3"),
        (DPO, "--loss_type sigmoid bco_pair --f_divergence_type forward_kl", "not defined for --loss_type bco_pair"),
        (DPO, "--loss_type aot --use_weighting", "not defined for --loss_type aot"),
        (DPO, "--loss_type orpo --ld_alpha 0.5", "not defined for --loss_type orpo"),
    ],
)
def test_a_flag_that_does_not_go_with_the_loss_is_refused(algorithm, flags, message):
    with pytest.raises(UserError, match=message):
        algorithm(**parse(algorithm, flags.split()))


@pytest.mark.parametrize(
    ("algorithm", "flags"),
    [
        (GRPO, "--loss_type sapo --delta 2"),
        (GRPO, "--vespo_k_neg 1"),
        (GRPO, "--loss_type vespo --importance_sampling_level sequence"),
        (GRPO, "--multi_objective_aggregation normalize_then_sum --scale_rewards none"),
        (DPO, "--label_smoothing 0.1"),
        (DPO, "--simpo_gamma 1"),
        (DPO, "--f_alpha_divergence_coef 0.2"),
        (DPO, "--loss_type simpo --precompute_ref_log_probs"),
    ],
)
def test_a_flag_that_the_loss_does_not_read_gives_a_warning(algorithm, flags):
    last_flag = [word for word in flags.split() if word.startswith("--")][-1]
    with pytest.warns(UserWarning, match=f"{last_flag} has no effect"):
        algorithm(**parse(algorithm, flags.split()))


def test_an_algorithms_own_flag_of_that_name_wins():
    @dataclass(kw_only=True)
    class Bonus(GRPO):
        entropy_coef: float = flag(0.0, "Its weight")
        project: bool = flag(False, "Whether to project the gradient")

    assert Bonus(**parse(Bonus, ["--entropy_coef", "0.5", "--project"])) == Bonus(entropy_coef=0.5, project=True)


def test_a_later_built_in_flag_stays_off_for_a_subclass_that_has_its_own_of_that_name(run):
    @dataclass(kw_only=True)
    class Own(GRPO):
        entropy_coef: float = flag(0.5, "Weight of this class's own term")
        pass_at: int = flag(4, "Something else")
        loss_type: str = flag("sapo", "Its own loss of that name")
        delta = 0.25

        def loss(self, batch):
            own = self.entropy_coef * self.delta * self.pass_at
            return super().loss(batch) | {"own": batch.token_mean(batch.mask * own)}

    @dataclass(kw_only=True)
    class OtherDefault(GRPO):
        entropy_coef: float = flag(0.5, "Weight of the entropy bonus")

    @dataclass(kw_only=True)
    class OtherDefaultAndCode(GRPO):
        entropy_coef: float = flag(0.5, "Weight of the entropy bonus")
        redeclares = ("entropy_coef",)

        def advantages(self, group):
            return super().advantages(group)

    with pytest.warns(UserWarning, match="Own has its own `(entropy_coef|pass_at|loss_type|delta)`"):
        own = run(Own(), eval_fraction=0.3)
    without = run(GRPO(), eval_fraction=0.3)
    assert own.metrics[1]["own"] == pytest.approx(0.5)
    assert own.weights.allclose(without.weights, atol=1e-5)

    with_bonus = run(GRPO(entropy_coef=0.5), eval_fraction=0.3)
    assert not with_bonus.weights.allclose(without.weights, atol=1e-3)
    for algorithm in (OtherDefault(), OtherDefaultAndCode()):
        assert run(algorithm, eval_fraction=0.3).weights.equal(with_bonus.weights)


@pytest.mark.filterwarnings("ignore:.*has its own")
@pytest.mark.parametrize("name", ["orpo", "simpo"])
def test_a_subclasss_own_loss_gets_the_same_batch_under_a_later_built_in_name(run, name):
    @dataclass(kw_only=True)
    class Own(DPO):
        loss_type: list[str] = flag(["mine"], "Its own loss")

        def loss(self, batch):
            return {"loss": batch.token_mean((batch.logps - batch.ref_logps).square())}

    named, unnamed = (run(algorithm, ref_model=tiny.make_model(seed=1)) for algorithm in (Own(loss_type=[name]), Own()))
    assert named.metrics[0]["loss"] == unnamed.metrics[0]["loss"] > 0
