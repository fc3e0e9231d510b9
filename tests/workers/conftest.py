import pytest

from opcheck.workers.worker import Workers


@pytest.fixture
def all_jobs_at_once(monkeypatch):
    """On a machine with a GPU, a search takes only the workers that happen to be ready. Here it waits for them."""
    monkeypatch.setattr(Workers, "at_hand", lambda self, most: [self.new() for _ in range(most)])
