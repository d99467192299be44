"""The ways in which the workers of a run can train together, and the choice among them.

To add one, write a subclass of `Strategy` in a file of its own, and name it in `STRATEGIES`.
"""

import pkgutil
from typing import TYPE_CHECKING

from raytrain.distributed.strategies.base import Strategy

if TYPE_CHECKING:
    from raytrain.config.job import Job

STRATEGIES = [
    "raytrain.distributed.strategies.zero:ZeroStrategy",
    "raytrain.distributed.strategies.shard:ShardStrategy",
    "raytrain.distributed.strategies.islands:IslandsStrategy",
    "raytrain.distributed.strategies.elastic:ElasticStrategy",
]
"""A job gets the first of these that applies to it. The last applies to every job."""


def strategy_for(job: "Job") -> Strategy:
    """Return the strategy that trains this job. This imports neither torch, DeepSpeed nor Ray."""
    strategies: list[Strategy] = [pkgutil.resolve_name(path)() for path in STRATEGIES]
    return next(strategy for strategy in strategies if strategy.applies_to(job)).for_job(job)
