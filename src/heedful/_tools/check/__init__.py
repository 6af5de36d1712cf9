"""`heedful check`: inputs that have broken attention kernels, for any function like SDPA."""
