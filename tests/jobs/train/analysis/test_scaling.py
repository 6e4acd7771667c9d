import pytest

from jaxfront import cost
from jaxfront._core._errors import InputError
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._jobs.train.analysis._scaling import Scaling

# Each of a step's five collectives takes a millisecond for each device.
PROFILE = cost.fit_profile(
    cost.Measurement(op=op, nbytes=nbytes, devices=devices, devices_per_node=devices, seconds=devices * 1e-3)
    for op in ("all_to_all", "all_gather", "all_reduce")
    for devices in (2, 6)
    for nbytes in (2**8, 2**16, 2**24)
)


@pytest.mark.parametrize(
    ("devices", "measured", "predicted"),
    [(2, 0.05, 0.05 - 0.01 + 0.03), (2, 0.005, 0.005 + 0.03), (4, 0.05, 0.05 + 0.03)],
)
def test_the_run_s_own_collectives_are_replaced_only_where_the_profile_explains_them(
    devices, measured, predicted
):
    (mesh,) = Scaling(TrainOptions(), devices, PROFILE).predict(measured)["meshes"]
    assert (mesh["devices"], mesh["batch_size"]) == (6, 6 * 512 // devices)
    assert mesh["step_seconds"] == pytest.approx(predicted)


@pytest.mark.parametrize(("asked", "cause"), [((), "no mesh larger"), ((6,), "more than the run's 6")])
def test_what_cannot_be_predicted_is_refused_before_the_run(asked, cause):
    with pytest.raises(InputError, match=cause):
        Scaling(TrainOptions(), 6, PROFILE, asked=asked)
