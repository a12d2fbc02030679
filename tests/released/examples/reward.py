"""A reward of your own. Add it to any command for GRPO or ReMax:

--reward_funcs accuracy examples/reward.py:shows_its_work --reward_weights 1 0.1
"""

import re


def shows_its_work(completions, log_metric):
    """From 0 to 1, for up to three lines that hold an equation. A function gets only the keywords that it names."""
    texts = [completion if isinstance(completion, str) else completion[0]["content"] for completion in completions]
    counts = [len(re.findall(r"^.*\d *= *-?\d", text, re.MULTILINE)) for text in texts]
    log_metric("equations", sum(counts) / len(counts))
    return [min(count, 3) / 3 for count in counts]
