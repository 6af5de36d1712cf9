"""What test_search.py plants in each process of a search, as its `sitecustomize`.

Times come from a formula, so that no test depends on a clock. `PLANTED` names the other faults.
"""

import math
import os
import random
import sys
import time

if "heedful._tools.bench.processes" in sys.orig_argv:
    from heedful._runtime.launcher import Launch
    from heedful._tools.bench import timing
    from heedful._tools.search import measuring

    PLANTED = os.environ["PLANTED"].split()
    first_call = Launch._first_call

    def seconds(knobs):
        if "noise" in PLANTED:
            return random.uniform(1, 1.5)
        if knobs is None:
            return 9.0
        if "workgroups" in knobs:
            return 1 + abs(math.log2(knobs["workgroups"] / 32))
        # Least at 8 rows and 2 warps, which is neither a first candidate nor next to one.
        steps = math.log2(knobs.get("rows", 1) / 8), math.log2(knobs["warps"] / 2)
        return 1 + sum(map(abs, steps))

    def launch(self, tensors):
        config = dict(zip(self._names, self._values, strict=True)).get("CONFIG")
        rows = getattr(config, "rows", None)
        if sys.modules[Launch.__module__]._runs:
            if rows == 8 and "idle" in PLANTED:
                return
            if rows == 8 and "crash" in PLANTED:
                os.abort()
            if rows == 8 and "hang" in PLANTED:
                time.sleep(600)
        first_call(self, tensors)

    Launch._first_call = launch
    measuring.Subject.timer = lambda self, key, knobs: lambda repetitions: seconds(knobs)
    timing.ROUND_SECONDS = 0
