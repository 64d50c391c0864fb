"""The verdict on a fit."""

from enum import StrEnum


class Status(StrEnum):
    CONVERGED = "converged"  # a certified local maximum, the highest found
    BOUNDARY = "boundary"  # the same, with some parameters exactly on an edge of their support
    FLAT = "flat"  # a ridge of maximisers
    UNBOUNDED = "unbounded"  # the density grows without limit, or peaks at infinity
    FAILED = "failed"  # none of these could be shown within the budget
    INVALID = "invalid"  # the data set cannot be fitted

    def __repr__(self) -> str:
        return repr(self.value)
