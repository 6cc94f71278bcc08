"""The variables by which a task sees only its own AMD cards."""

import pytest

from psboot.hardware.visibility import Visible


@pytest.mark.parametrize(("cards", "renumbered"), [("2,3", "0,1"), ("", "")])
def test_hips_variable_is_set_beside_rocms(cards, renumbered):
    amd = Visible(("2", "3"), ("ROCR_VISIBLE_DEVICES",))
    assert amd.pinned({"CUDA_VISIBLE_DEVICES": cards}) == {
        "ROCR_VISIBLE_DEVICES": cards,
        "HIP_VISIBLE_DEVICES": renumbered,
        "CUDA_VISIBLE_DEVICES": renumbered,
    }
