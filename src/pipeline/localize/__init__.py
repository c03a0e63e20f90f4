"""A second look at a verdict: where a wrong result arises, and whether it is wrong at all. See docs/locating.md."""

from pipeline.localize.localizer import localize

__all__ = ["localize"]
