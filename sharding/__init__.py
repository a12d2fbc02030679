"""Where models live: ranks, loading, LoRA, frozen models, the optimizer step and saving.

Importing this package does not import torch.
"""

from typing import TYPE_CHECKING

from sharding._exports import keep_old_module, lazy_exports
from sharding.backends.registry import choose_sharder, make_sharder, sharder_options_class
from sharding.cpu.malloc_tuning import tuned_malloc
from sharding.distributed.accelerate_config import launched_ranks, launcher_settings
from sharding.distributed.parallelism_config import parallelism_flags
from sharding.errors import RunError, UserError, first_line, report_error
from sharding.flags import Flag, FlagGroup, flag, validate_flags
from sharding.hub_outage import explain_hub_outage
from sharding.options import Lora, LoraOptions, SharderOptions
from sharding.source_arguments import checked_init_kwargs, model_source, trusting_remote_code
from sharding.terminal_text import escape_python_output, printable
from sharding.user_code import import_named, import_source, importing_files_once, users_traceback

if TYPE_CHECKING:
    from sharding.device_stats import flop_per_token, matmul_rate, peak_memory
    from sharding.distributed.host_transfers import download, upload
    from sharding.distributed.ranks import Ranks
    from sharding.distributed.sequence_parallel import SequenceParallelGroup
    from sharding.memory_estimate import MemoryEstimate, ModelSize, RankLoad, ShardingLayout, estimate_memory
    from sharding.models.load_rehearsal import rehearse_loading
    from sharding.models.metadata import adapter_of, load_config, load_tokenizer, offers_remote_code
    from sharding.models.placement import Piece, Placement
    from sharding.models.prepared_model import PreparedModel
    from sharding.models.sequence_classifier import ScalarHeadOptions, describes_classifier
    from sharding.models.unsharded_model import UnshardedModel
    from sharding.sharder import Sharder
    from sharding.state.checkpoint_export import export_checkpoint
    from sharding.state.model_export import export_model
    from sharding.state.sharded_state import ShardedState

__all__ = [
    "Flag",
    "FlagGroup",
    "Lora",
    "LoraOptions",
    "MemoryEstimate",
    "ModelSize",
    "Piece",
    "Placement",
    "PreparedModel",
    "RankLoad",
    "Ranks",
    "RunError",
    "ScalarHeadOptions",
    "SequenceParallelGroup",
    "ShardedState",
    "Sharder",
    "SharderOptions",
    "ShardingLayout",
    "UnshardedModel",
    "UserError",
    "adapter_of",
    "checked_init_kwargs",
    "choose_sharder",
    "describes_classifier",
    "download",
    "escape_python_output",
    "estimate_memory",
    "explain_hub_outage",
    "export_checkpoint",
    "export_model",
    "first_line",
    "flag",
    "flop_per_token",
    "import_named",
    "import_source",
    "importing_files_once",
    "launched_ranks",
    "launcher_settings",
    "load_config",
    "load_tokenizer",
    "make_sharder",
    "matmul_rate",
    "model_source",
    "offers_remote_code",
    "parallelism_flags",
    "peak_memory",
    "printable",
    "rehearse_loading",
    "report_error",
    "sharder_options_class",
    "trusting_remote_code",
    "tuned_malloc",
    "upload",
    "users_traceback",
    "validate_flags",
]

# These import torch, so they are imported on first use.
__getattr__ = lazy_exports(
    __name__,
    {
        "sharding.device_stats": ["flop_per_token", "matmul_rate", "peak_memory"],
        "sharding.distributed.host_transfers": ["download", "upload"],
        "sharding.distributed.ranks": ["Ranks"],
        "sharding.distributed.sequence_parallel": ["SequenceParallelGroup"],
        "sharding.memory_estimate": ["MemoryEstimate", "ModelSize", "RankLoad", "ShardingLayout", "estimate_memory"],
        "sharding.models.load_rehearsal": ["rehearse_loading"],
        "sharding.models.metadata": ["adapter_of", "load_config", "load_tokenizer", "offers_remote_code"],
        "sharding.models.placement": ["Piece", "Placement"],
        "sharding.models.prepared_model": ["PreparedModel"],
        "sharding.models.sequence_classifier": ["ScalarHeadOptions", "describes_classifier"],
        "sharding.models.unsharded_model": ["UnshardedModel"],
        "sharding.sharder": ["Sharder"],
        "sharding.state.checkpoint_export": ["export_checkpoint"],
        "sharding.state.model_export": ["export_model"],
        "sharding.state.sharded_state": ["ShardedState"],
    },
)

keep_old_module("sharding.launch")
keep_old_module("sharding.launch.ranks", Ranks="sharding:Ranks")
keep_old_module("sharding.models.model", Model="sharding:PreparedModel")
keep_old_module("sharding.models.unplaced", Unplaced="sharding:UnshardedModel")
