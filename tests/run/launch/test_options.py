import pytest

from jaxfront._core._errors import InputError
from jaxfront._run.launch._options import Place, ProcessFlags, place_of, slurm_gpus

BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
TASK = BATCH_SCRIPT | {
    "SLURM_STEP_NODELIST": "n[1-2]",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
}


@pytest.mark.parametrize(
    ("flags", "devices", "environment"),
    [
        ({}, 8, {}),
        ({}, 8, BATCH_SCRIPT),
        ({}, 8, TASK | {"SLURM_STEP_NUM_TASKS": "1"}),
        ({}, 8, TASK | {"SLURM_PTY_PORT": "4000"}),
        ({}, 8, TASK | {"SLURM_STEP_ID": "4294967290"}),
        ({}, None, TASK),
        ({"num_processes": 1}, 8, TASK),
    ],
)
def test_a_lone_process_waits_for_nobody(flags, devices, environment):
    assert place_of(ProcessFlags(**flags), devices, environment) == Place()


def test_slurm_fills_in_only_what_the_flags_leave_open():
    assert place_of(ProcessFlags(), 8, TASK) == Place(3, 4, None, in_slurm=True)
    assert place_of(ProcessFlags(coordinator="n1:5"), None, TASK) == Place(3, 4, "n1:5", in_slurm=True)
    flags = ProcessFlags(coordinator="[::1]:5", num_processes=2, process_id=0)
    assert place_of(flags, None, TASK) == Place(0, 2, "[::1]:5")


@pytest.mark.parametrize(
    ("flags", "devices", "cause"),
    [
        ({"coordinator": "n1:5"}, None, "--num_processes and --process_id"),
        ({"num_processes": 2, "process_id": 0}, None, "--coordinator"),
        ({"coordinator": "n1"}, None, "HOST:PORT"),
        ({"coordinator": "n1:65536"}, None, "HOST:PORT"),
        ({"coordinator": "n1:5", "num_processes": 2, "process_id": 2}, None, "from 0 to 1"),
        ({"coordinator": "n1:5", "num_processes": 2, "process_id": 0}, 3, "share equally"),
    ],
)
def test_flags_that_would_leave_processes_waiting_are_refused(flags, devices, cause):
    with pytest.raises(InputError, match=cause):
        place_of(ProcessFlags(**flags), devices, BATCH_SCRIPT)


def test_the_tasks_of_a_node_take_different_gpus():
    assert slurm_gpus(4, TASK | {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}) == [4, 5, 6, 7]
    assert slurm_gpus(1, TASK | {"CUDA_VISIBLE_DEVICES": "5"}) == [0]
    assert slurm_gpus(1, TASK | {"JAX_LOCAL_DEVICE_IDS": "2"}) is None
