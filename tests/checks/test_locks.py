"""Sharing a GPU's memory. A lock on a file keeps out another holder in the same process too."""

import pytest

from opcheck.checks.scale.locks import PLACES, take_places


@pytest.fixture(autouse=True)
def own_locks(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def test_cases_run_side_by_side_until_the_places_are_gone():
    first, _ = take_places("a", PLACES - 2, 0), take_places("a", 2, 0.5)
    with pytest.raises(TimeoutError):
        take_places("a", 1, 0.05)
    first()
    take_places("a", PLACES - 2, 0.5)


def test_a_case_that_wants_more_than_all_waits_for_all_and_keeps_none_if_it_gives_up():
    give_back = take_places("a", 1, 0)
    with pytest.raises(TimeoutError):
        take_places("a", 10 * PLACES, 0.05)
    give_back()
    take_places("a", 10 * PLACES, 0)
    with pytest.raises(TimeoutError):
        take_places("a", 1, 0)
