"""The tally fails a suite that has failed, crashed, or skipped a test without a true reason."""

import subprocess
import sys

import pytest
import tally

SKIPPING = """
import pytest
def test_one(): pass
def test_other(): pytest.skip({reason!r})
"""


def results_of(directory, reason):
    """Those of a real run of pytest, in which one of two tests is skipped."""
    (directory / "test_it.py").write_text(SKIPPING.format(reason=reason))
    command = [sys.executable, "-m", "pytest", "--junitxml=suite.xml", "test_it.py"]
    done = subprocess.run(command, cwd=directory, capture_output=True)
    (directory / "suite.status").write_text(str(done.returncode))
    return directory


@pytest.mark.parametrize(
    "reason, status, last_line",
    [
        ("the page says: a fragment", 0, "1 passed, 0 failed, 1 skipped"),
        ("built without UCX", 1, "1 passed, 1 failed, 0 skipped"),
    ],
)
def test_only_a_known_reason_passes(tmp_path, reason, status, last_line):
    command = [sys.executable, tally.__file__, results_of(tmp_path, reason)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (status, last_line)
    assert "test_other" in done.stdout and reason in done.stdout


def test_a_known_reason_must_hold_on_this_machine(tmp_path, monkeypatch):
    results = results_of(tmp_path, "making network namespaces takes root")
    for root in (False, True):
        monkeypatch.setattr(tally, "is_root", lambda root=root: root)
        assert tally.main(results) == int(root)


def test_a_suite_that_left_no_report_fails(tmp_path, capsys):
    (tmp_path / "suite.status").write_text("139")
    assert tally.main(tmp_path) == 1
    assert "exit status 139" in capsys.readouterr().out
