"""A second look at a verdict: where a wrong result arises, and whether it is wrong at all. See docs/locating.md."""

from pipeline.localize.inquiry import look_again

__all__ = ["look_again"]
