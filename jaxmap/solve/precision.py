"""The limits and tolerances that depend on the float type. Only ``jm.mode`` meets float32."""

import math
from typing import NamedTuple


class Precision(NamedTuple):
    log_limit: float  # fourth powers of its exponential still fit
    logit_limit: float  # beyond this, a fraction rounds to one
    bottomless: float  # a loss this low has no minimum worth looking for
    noise: float  # the relative rounding in a loss
    least_probe: float  # in sd; nearer than this, rounding would drown the gradient
    slack: float  # a slope or a gap below this, in sd, counts as zero
    least_pivot: float  # in a frame that fits, only a direction with no curvature is below this

    @property
    def edge_gap(self) -> float:
        """ "On an edge" is evaluated this far inside it."""
        return math.exp(-self.log_limit)


DOUBLE = Precision(100.0, 34.0, -1e100, 1e-13, 1e-5, 1e-6, 1e-9)
SINGLE = Precision(21.0, 15.0, -1e30, 1e-6, 2e-2, 1e-4, 1e-5)
