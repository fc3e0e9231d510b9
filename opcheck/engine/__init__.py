"""Search, shrink, confirm and save. Every way into opcheck runs this."""

from opcheck.engine.replay import replay
from opcheck.engine.search import run_spec
from opcheck.engine.settings import Settings

__all__ = ["Settings", "replay", "run_spec"]
