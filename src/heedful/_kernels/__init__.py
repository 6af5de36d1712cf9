"""Device code only. The back ends choose configurations and launch it."""
