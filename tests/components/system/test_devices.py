from contextlib import ExitStack

import pytest

from rlscale.components.core.errors import UserError
from rlscale.components.system.devices import claim_gpus


def test_arms_never_share_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "a,b,c")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with ExitStack() as first, ExitStack() as second:
        assert claim_gpus(2, first) == ["a", "b"]
        assert claim_gpus(2, second) is None
        assert claim_gpus(1, second) == ["c"]
        first.close()
        assert claim_gpus(2, second) == ["a", "b"]
        with pytest.raises(UserError, match="needs 4 GPUs"):
            claim_gpus(4, second)
