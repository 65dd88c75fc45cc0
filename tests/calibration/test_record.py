import pytest

from calibration.record import Calibration
from runtime import InputError


@pytest.mark.parametrize(("content", "message"), [("{", "not a valid calibration"), ('{"format": 99}', "upgrade")])
def test_unreadable_file_is_rejected(tmp_path, content, message):
    (tmp_path / "calibration.json").write_text(content)
    with pytest.raises(InputError, match=message):
        Calibration.read(tmp_path / "calibration.json")
