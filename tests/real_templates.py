"""The chat templates that TRL ships, each with a tiny tokenizer that has the template's own tokens."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

_SPECIAL = re.compile(
    r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\|\"\|>|<(?:start|end)_of_\w+>|\[/?(?:INST|THINK|ARGS|TOOL_[A-Z]+)\]"
    r"|</assistant>|<assistant>"
)
_NOT_SPECIAL = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # as in Qwen's tokenizers


@cache
def tokenizer_for(name):
    """Byte-level, with merges that can span the end of a header. Its EOS is not the turn end, as in a base model."""
    template = (FOLDER / f"{name}.jinja").read_text("utf-8")
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = [("\u010a", "\u010a"), ("\u0120", "B"), ("t", "h")]
    vocabulary |= {"".join(pair): 256 + index for index, pair in enumerate(merges)}
    core = Tokenizer(models.BPE(vocabulary, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted(set(_SPECIAL.findall(template))))
    core.add_tokens([AddedToken(tag, normalized=False) for tag in _NOT_SPECIAL])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=template
    )
