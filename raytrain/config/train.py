"""The `train` section of a job file."""

import itertools
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from raytrain.config.section import Fraction, Section

WSD_WARMUP = 20
"""The default warm-up of `wsd`. It is a number of steps, since a share would change with the length of the run."""


class ModelPart(Section):
    """One entry of `train.parts`: a learning rate and a warm-up for some of the weights."""

    lr: float | None = Field(default=None, gt=0)
    warmup: float | None = Field(default=None, ge=0)


class Phase(ModelPart):
    """One entry of `train.phases`: a range of steps with settings of its own. The rest come from `train`."""

    share: float = Field(gt=0, le=1)
    """The phase's share of the run's steps."""
    max_length: int | None = Field(default=None, ge=8)
    batch_size: PositiveInt | None = None
    micro_batch: PositiveInt | None = None


class Islands(Section):
    """`train.islands`: parts of the batch that train apart for a round of steps, and are then averaged."""

    count: PositiveInt = 4
    """The model depends on this number, and not on the workers. No more workers than islands are of use."""
    steps: PositiveInt = 30
    """The steps in a round."""
    outer_lr: float = Field(default=1.0, gt=0)
    """The rate at which a round's mean change is applied."""
    outer_momentum: float = Field(default=0.5, ge=0, lt=1)


def _refuse_beside(key: str, others: Mapping[str, object]) -> None:
    """Raise if any of the other keys of `train` is set, since it cannot be used with this one."""
    for other, is_set in others.items():
        if is_set:
            raise ValueError(f"train.{other} cannot be used with train.{key}")


class Train(Section):
    """The `train` section: how long to train, on what batches, and with which optimizer and precision."""

    epochs: float | None = Field(default=None, gt=0)
    """Passes over the data; 3 unless `steps` is set."""
    steps: PositiveInt | None = None
    """Optimizer steps, in place of `epochs`."""
    batch_size: PositiveInt = 32
    """Examples in a step, over all workers."""
    micro_batch: PositiveInt | None = None
    """Examples in one forward pass. By default a quarter of the batch, or fewer for a large model."""
    phases: tuple[Phase, ...] = ()
    """The phases of a language model's run. If one has a rate or a warm-up, each has a schedule of its own."""
    optimizer: str = "adamw"
    """A name in `raytrain.training.optim.registry`, or a user's own class as `package.module:Class`."""
    lr: float = Field(default=5e-5, gt=0)
    """The peak learning rate."""
    schedule: Literal["linear", "cosine", "constant", "inverse_sqrt", "slanted_triangular", "wsd"] = "linear"
    """What the rate does after the warm-up."""
    warmup: Annotated[float, Field(ge=0)] = 0.06
    """A number of steps or, below 1, a share of all steps. Under `wsd` the default is `WSD_WARMUP`."""
    cooldown: Annotated[float, Field(gt=0)] = 0.2
    """The last part of a `wsd` run, in which the rate falls. It is given in the same way as `warmup`."""
    parts: dict[str, ModelPart] = {}
    """A rate and a warm-up of their own for the weights whose names start with a key, such as `decoder`."""
    layer_decay: float = Field(default=1, ge=1)
    """Each layer's rate is that of the layer above, divided by this."""
    unfreeze: Literal["epoch"] | PositiveInt | None = None
    """Only the head learns at first, and one more layer from the top after each epoch, or this many steps."""
    weight_decay: float = Field(default=0.01, ge=0)
    """Not applied to biases and norms."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: float = Field(default=1e-8, gt=0)
    clip: float = Field(default=1.0, ge=0)
    """Largest gradient norm; 0 turns clipping off."""
    skip_spikes: float | None = Field(default=None, ge=2)
    """Skip a step whose loss is this many standard deviations above that of recent steps."""
    seed: NonNegativeInt = 0
    """Decides new weights, the order of examples, dropout and masks."""
    exact: bool = False
    """The same bits at any worker count."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations on dev. By default one epoch."""
    metric: str | None = None
    """The dev metric that picks the best model. By default the task's own."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations in a row with no gain."""
    keep_best: bool = True
    """Export the weights that scored best on dev, rather than the last."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is fp32 on a CPU, bf16 on a GPU that has it, and otherwise fp16 with loss scaling."""
    exchange: Literal["fp32", "bf16"] = "fp32"
    """What gradients are rounded to between workers."""
    islands: Islands | None = None
    """Exchange once in a round of steps, for links that are too slow to exchange in each."""
    compile: bool | Literal["graphs"] = False
    """Run the transformer's blocks through `torch.compile`. On a GPU, `graphs` also replays them as CUDA graphs."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass to save memory."""
    shard: bool = False
    """Divide the weights, the gradients and the optimizer's state among the workers of each replica, by FSDP2."""
    zero: Literal[0, 1, 2, 3] = 0
    """DeepSpeed ZeRO stage; 0 keeps a whole copy of the state on each worker."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What ZeRO keeps in CPU memory. `all` adds the parameters and needs stage 3."""

    @model_validator(mode="before")
    @classmethod
    def _warmup_of_wsd(cls, keys: Any) -> Any:
        return {"warmup": WSD_WARMUP} | keys if isinstance(keys, dict) and keys.get("schedule") == "wsd" else keys

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("train.epochs and train.steps are both set; keep one")
        if self.shard:
            graphs = self.compile == "graphs"
            others = {"zero": self.zero, "exact": self.exact, "unfreeze": self.unfreeze, "compile: graphs": graphs}
            _refuse_beside("shard", others)
        if self.islands:
            _refuse_beside("islands", {"zero": self.zero, "shard": self.shard, "skip_spikes": self.skip_spikes})
            if self.smallest_batch < self.islands.count:
                raise ValueError(f"a batch of {self.smallest_batch} cannot be split among {self.islands.count} islands")
        if self.zero and self.exact:
            raise ValueError("train.exact cannot hold under train.zero, which sums gradients in an order of its own")
        if self.exchange != "fp32" and (self.exact or self.zero):
            raise ValueError("train.exchange cannot be set with train.exact or train.zero, which have their own")
        if self.zero and self.compile == "graphs":
            raise ValueError("train.compile: graphs needs weights that stay in place, and train.zero moves them")
        if self.zero and self.unfreeze:
            raise ValueError("train.unfreeze cannot be used with train.zero, which expects a gradient for each weight")
        if self.zero and self.skip_spikes:
            raise ValueError("train.skip_spikes cannot be used with train.zero, which updates before it knows the loss")
        if self.parts and any(phase.lr or phase.warmup is not None for phase in self.phases):
            raise ValueError("train.parts and train.phases both set rates; keep one")
        if self.phases and not math.isclose(sum(phase.share for phase in self.phases), 1):
            raise ValueError("the shares of train.phases must add up to 1")
        if self.phases and not (self.steps and all(self.phase_steps())):
            raise ValueError("train.phases needs train.steps, and enough of them for each phase to have one")
        least_zero = {"none": 0, "optimizer": 1, "all": 3}[self.offload]
        if self.zero < least_zero:
            raise ValueError(f"train.offload: {self.offload} needs train.zero of at least {least_zero}")
        return self

    @property
    def smallest_batch(self) -> int:
        return min((phase.batch_size or self.batch_size for phase in self.phases), default=self.batch_size)

    def is_in_16_bits(self, on_gpus: bool) -> bool:
        return self.precision in ("bf16", "fp16") or (on_gpus and self.precision == "auto")

    @property
    def round_steps(self) -> int:
        """The steps from one exchange to the next. Only there can a run be saved, scored or stopped."""
        return self.islands.steps if self.islands else 1

    def phase_steps(self) -> list[range]:
        """Return the steps of each phase, counted from 1."""
        shares = itertools.accumulate((phase.share for phase in self.phases), initial=0.0)
        ends = [round(share * (self.steps or 0)) for share in shares]
        return [range(start + 1, end + 1) for start, end in itertools.pairwise(ends)]

    def last_step_before_cooldown(self, total: int) -> int | None:
        """Return the last step that a `wsd` run of `total` steps has in common with any longer one."""
        if self.schedule != "wsd" or self.phases:
            return None
        last = max(total - in_steps(self.cooldown, total), 0)
        return last - last % self.round_steps

    def warmup_shares(self) -> dict[str, float]:
        """Return each warm-up that is a share of all steps, by its key."""
        warmups = {f"train.parts.{name}.warmup": part.warmup or 0 for name, part in self.parts.items()}
        return {key: value for key, value in ({"train.warmup": self.warmup} | warmups).items() if 0 < value < 1}


def in_steps(length: float, total: int) -> int:
    """Return the steps in a warm-up or a cool-down. A length below 1 is a share of the `total`."""
    return math.ceil(length * total) if length < 1 else int(length)
