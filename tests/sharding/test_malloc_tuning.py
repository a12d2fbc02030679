"""What glibc keeps of freed memory, each time in a process whose heap is fresh."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the allocator is not glibc's")

START = """
import threading, time
from sharding.cpu import malloc_tuning
began = malloc_tuning.resident()
grown = lambda: (malloc_tuning.resident() - began) >> 20
block = lambda megabytes: b"x" * (megabytes << 20)
"""


def printed(script, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    output = subprocess.check_output([sys.executable, "-c", START + script], env=environment | variables, timeout=120)
    return [int(word) for word in output.split()]


@pytest.mark.parametrize(("variables", "kept"), [({}, 100), ({"MALLOC_MMAP_THRESHOLD_": "65536"}, 0)])
def test_a_freed_block_is_kept_until_the_end_unless_the_environment_chose(variables, kept):
    script = """
malloc_tuning.POLL_SECONDS = 1000
with malloc_tuning.tuned_malloc():
    block(100)
    print(grown())
print(grown(), threading.active_count())
"""
    during, after, threads = printed(script, **variables)
    assert (during, after) == pytest.approx((kept, 0), abs=10)
    assert threads == 1


def test_gaps_that_no_block_fits_are_handed_back_at_a_new_peak():
    script = """
malloc_tuning.SLACK = 20 << 20
with malloc_tuning.tuned_malloc():
    small = [block(1) for _ in range(400)]
    del small[::2]
    large = [block(4) for _ in range(75)]
    deadline = time.monotonic() + 30
    while grown() > 530 and time.monotonic() < deadline:
        time.sleep(0.05)
    print(grown())
"""
    assert printed(script) == [pytest.approx(200 + 300, abs=30)]  # and not 400 + 300
