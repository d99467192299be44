"""`train.islands`: the elastic strategy with one exchange in each round of steps, for slow links."""

from typing import TYPE_CHECKING

from raytrain.distributed.strategies.elastic import ElasticStrategy

if TYPE_CHECKING:
    import torch

    from raytrain.config.job import Job
    from raytrain.training.engines.base import Engine
    from raytrain.training.loop import Trainer
    from raytrain.training.run_spec import RunSpec


class IslandsStrategy(ElasticStrategy):
    """Workers join and leave between rounds. Within one their weights differ, so no comparison finds a flipped bit."""

    drill_faults = ("kill", "freeze", "hang", "slow")

    def applies_to(self, job: "Job") -> bool:
        return job.train.islands is not None

    def engine(self) -> "type[Engine]":
        from raytrain.training.engines.islands import IslandEngine

        return IslandEngine

    def make_trainer(self, run_spec: "RunSpec", device: "torch.device") -> "Trainer":
        from raytrain.training.islands import IslandTrainer

        return IslandTrainer(run_spec, device, self.engine())
