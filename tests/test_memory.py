import subprocess
import sys

import pytest

from d3_export.stand_in import tiny_config, write_random

GROWTH = """
import sys
from d3_decide import D3Engine
peak = lambda: int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
engine = D3Engine(sys.argv[1])
before = peak()
response = engine.system_one(state="1" * 8000, questions={"q": {"type": "noul"}})
assert response["usage"]["input_tokens"] > 8000
print((peak() - before) // 1000)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("mode", ["noncausal_full_attention", "causal"])
def test_a_long_prompt_never_holds_its_score_matrix(tmp_path, mode):
    write_random(tmp_path / "model", tiny_config(), name="long", attention_mode=mode)
    done = subprocess.run([sys.executable, "-c", GROWTH, tmp_path / "model"], capture_output=True, check=True)
    assert int(done.stdout) < 200  # MB; four heads' scores would take 1,000


KEPT = """
import sys
from d3_decide import D3Engine
resident = lambda: int(open("/proc/self/status").read().partition("VmRSS:")[2].split()[0])
engine = D3Engine(sys.argv[1])
engine.ask("1", None, "noul", "Is it?")
before = resident()
engine.ask("1" * 12_000, None, "noul", "Is it?")
print((resident() - before) // 1000)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_long_prompts_memory_is_given_back(tiny_folder):
    done = subprocess.run([sys.executable, "-c", KEPT, tiny_folder], capture_output=True, check=True)
    assert int(done.stdout) < 30  # MB
