"""Settings that are mistyped, or that come from TRL."""

from dataclasses import dataclass, fields

import pytest

from algos import DPO, GRPO, UserError, flag
from algos.config.command_line import parse
from algos.config.flag_schema import FlagSchema
from algos.config.trl_flags import TRL_ONLY_FLAGS


def test_a_mistyped_flag_or_key_is_refused_with_the_nearest_name_and_a_lora_flag_switches_lora_on(run, tmp_path):
    (tmp_path / "run.yaml").write_text("num_generatons: 4\n")
    for arguments in (["--num-generatons", "4"], ["--config", str(tmp_path / "run.yaml")]):
        with pytest.raises(UserError, match="Did you mean num_generations"):
            parse(GRPO, arguments)
    assert '"r": 8' in (run(DPO(), lora_r=8).output_dir / "adapter_config.json").read_text()


@pytest.mark.parametrize("algorithm", [GRPO, DPO])
def test_each_of_trls_flags_is_known(algorithm):
    import trl as peer

    classes = (getattr(peer, f"{algorithm.__name__}Config"), peer.ModelConfig, peer.ScriptArguments)
    theirs = {item.name for cls in classes for item in fields(cls) if item.init}
    flags = FlagSchema(algorithm, {}).flags_by_owner.values()
    ours = {name for group in flags for item in group for name in (item.name, item.alias)}
    assert theirs - ours - TRL_ONLY_FLAGS == set()
    assert ours & TRL_ONLY_FLAGS == set()


@pytest.mark.parametrize(
    ("flags", "advice"),
    [("--use_vllm", "--rollout vllm"), ("--fp16 true", "--bf16"), ("--lora-dropout=0.05", "always off")],
)
def test_one_that_we_lack_says_what_to_use(flags, advice):
    with pytest.raises(UserError, match=advice):
        parse(GRPO, flags.split())


def test_a_harmless_one_is_accepted_from_flags_files_and_python(run, tmp_path):
    (tmp_path / "run.yaml").write_text("use_liger_kernel: true\nlora_dropout: 0.0\nfsdp: null\nreport_to: none\n")
    with pytest.warns(UserWarning, match="no effect here") as caught:
        given = parse(GRPO, ["--config", str(tmp_path / "run.yaml"), "--do_train", "--fp16", "False", "--seed", "1"])
        run(DPO(), dataloader_num_workers=4, report_to=[])
    assert given == {"seed": "1", "report_to": "none"}
    assert sum("TRL's" in str(warning.message) for warning in caught) == 3


def test_an_algorithms_own_flag_of_that_name_wins():
    @dataclass(kw_only=True)
    class Bonus(GRPO):
        entropy_coef: float = flag(0.0, "Its weight")
        project: bool = flag(False, "Whether to project the gradient")

    assert Bonus(**parse(Bonus, ["--entropy_coef", "0.5", "--project"])) == Bonus(entropy_coef=0.5, project=True)
