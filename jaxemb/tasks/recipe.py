"""The defaults of a fine-tuning run that depend on the size of its data and of its model."""

import math

from jaxemb.checkpoint.stored import TaskModel
from jaxemb.tasks.finetune_config import FinetuneConfig

# A few epochs of a small table end before a new head has learnt anything.
_LEAST_STEPS, _MOST_EPOCHS = 200, 100
# Saving more often than this would take longer than training.
_LEAST_STEPS_BETWEEN_CHECKPOINTS = 20
# The usual learning rate is for BERT-base. A narrower model hardly moves under it.
_BASE_WIDTH, _WIDTH_EXPONENT, _HIGHEST_LEARNING_RATE = 768, 1.5, 5e-4


def resolve_defaults(
    settings: FinetuneConfig, asked: FinetuneConfig, model: TaskModel, steps_per_epoch: float
) -> FinetuneConfig:
    """The settings with their number of steps and their learning rate filled in.

    `asked` is the config as it was read, which knows the keys that the user gave. Those stand.
    """
    train, optimizer = settings.train, settings.optimizer
    adapts = not settings.legacy.fixed_finetuning_defaults

    steps = math.ceil(train.epochs * steps_per_epoch)
    if adapts and "epochs" not in asked.given("train"):
        steps = max(steps, min(_LEAST_STEPS, math.ceil(_MOST_EPOCHS * steps_per_epoch)))
    checkpoint_every = max(math.ceil(steps_per_epoch), _LEAST_STEPS_BETWEEN_CHECKPOINTS)
    usual = {"steps": steps, "checkpoint_every": checkpoint_every}
    unset = {key: value for key, value in usual.items() if key not in train.model_fields_set}

    if adapts and model.backbone and model.trains_backbone and _has_usual_learning_rate(asked):
        narrowness = max(_BASE_WIDTH / model.backbone.config.traits().dim, 1)
        scaled = optimizer.learning_rate * narrowness**_WIDTH_EXPONENT
        rounded = float(f"{min(scaled, _HIGHEST_LEARNING_RATE):.2g}")
        optimizer = optimizer.replace(learning_rate=rounded)
    return settings.replace(train=train.replace(**unset), optimizer=optimizer)


def _has_usual_learning_rate(asked: FinetuneConfig) -> bool:
    """Whether neither the user nor the preset has chosen one."""
    usual = FinetuneConfig.read({}).optimizer.learning_rate
    is_given = "learning_rate" in asked.given("optimizer")
    return not is_given and asked.optimizer.learning_rate == usual
