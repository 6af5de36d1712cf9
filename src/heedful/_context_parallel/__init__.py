"""The workings of `heedful.distributed`.

1. The ranks exchange their lengths and settings, and each derives the same schedule.
2. Under `causal`, late rows see more keys. If balancing saves over a tenth of the time, the
   sequence is cut into `2 * ranks` stretches, and rank `r` takes the `r`-th from each end. This
   exchange overlaps no computing.
3. Keys and values travel round a ring, the next slice arriving while a rank attends to the present
   one. Slices that no rank needs are skipped, so a short window takes one transfer.
4. In the backward pass their gradients follow them round. Sums are kept in at least float32.

The gradient of `alibi` costs about one more forward pass. Batch items whose documents or prefixes
differ are computed one by one.
"""
