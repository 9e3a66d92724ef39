"""The local stack of `rlscale up`."""
