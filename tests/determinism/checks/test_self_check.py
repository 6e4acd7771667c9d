"""tests/cli/test_doctor.py runs the checks themselves."""

import pytest

from jaxfront import InputError
from jaxfront.determinism import check_device


@pytest.mark.parametrize("dtypes", [[], ["int32"], "float32"])
def test_types_that_cannot_be_checked_are_refused(dtypes):
    with pytest.raises(InputError, match="give a list of any of float32"):
        check_device(dtypes)
