import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from rlscale.components.core.errors import UserError
from rlscale.components.system.devices import claim_gpus


def test_a_gpu_is_claimed_only_once(monkeypatch, tmp_path):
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


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as two users")
def test_users_see_each_others_claims_and_can_claim_after_each_other(monkeypatch):
    def claim_as(user, held):
        os.seteuid(user)
        try:
            return claim_gpus(1, held)
        finally:
            os.seteuid(0)

    with tempfile.TemporaryDirectory() as shared, ExitStack() as first, ExitStack() as second:
        Path(shared).chmod(0o1777)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "a")
        monkeypatch.setattr("tempfile.tempdir", shared)
        with ExitStack() as warm_up:
            # As root first, so that all imports are done.
            claim_gpus(1, warm_up)
        shutil.rmtree(Path(shared, "rlscale-gpus"))
        assert (claim_as(1001, first), claim_as(1002, second)) == (["a"], None)
        first.close()
        assert claim_as(1002, second) == ["a"]
