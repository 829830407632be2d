"""Now ``fxpils.ranks``; delete this file once nothing imports it."""

from fxpils.ranks import Ranks, world

__all__ = ["Ranks", "world"]
