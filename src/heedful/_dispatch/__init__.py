"""From a call to a plan: looked up by signature, and on a miss chosen among the back ends."""
