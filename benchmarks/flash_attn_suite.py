"""Run a random sample of flash-attn's own tests against heedful's layer, on a GPU.

Give it `tests/test_flash_attn.py`, `tests/test_rotary.py` or `hopper/test_flash_attn.py` in a clone
of flash-attention, which need not be built. They import einops. Other arguments go to pytest.
"""

import argparse
import importlib
import random
import sys
from typing import Any

import pytest

from heedful.compat import flash_attn

# These assert the wording of its errors, a limit that we lack, or its own kernels and operators.
ABOUT_ITS_BUILD = (
    "test_flash_attn_generator_arg_must_be_none",
    "test_flash_attn_kvcache_paged_block_table_bounds",
    "test_flash_attn_varlen_paged_kv_num_splits",
    "test_flash3_bw_compatibility",
    "test_compilation_count",
)


class Sample:
    def __init__(self, count: int, seed: int) -> None:
        self.count, self.random = count, random.Random(seed)

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc: Any) -> None:
        """Draws the cases, since collecting the product of all parameters takes minutes."""
        own = metafunc.definition.own_markers
        if not (marks := [x.args for x in own if x.name == "parametrize"]):
            return
        own[:] = [x for x in own if x.name != "parametrize"]
        pools = [values if "," in names else [(x,) for x in values] for names, values in marks]
        cases = {sum(map(self.random.choice, pools), ()) for _ in range(self.count)}
        metafunc.parametrize(",".join(names for names, _ in marks), sorted(cases, key=repr))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        wanted = [x for x in items if x.originalname not in ABOUT_ITS_BUILD]
        items[:] = self.random.sample(wanted, min(self.count, len(wanted)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    given, others = parser.parse_known_args()
    if not flash_attn.install():
        parser.error("flash-attn is installed, so its tests would not reach heedful")
    importlib.import_module("flash_attn_interface")  # before pytest puts the clone's on the path
    return pytest.main([given.file, "-q", *others], [Sample(given.count, given.seed)])


if __name__ == "__main__":
    sys.exit(main())
