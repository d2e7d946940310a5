"""The recipes that measure.py compares, as changes to the preset `modernbert-base`."""

BASELINE = {
    "model.num_layers": 4,
    "model.width": 128,
    "model.num_heads": 4,
    "model.mlp_width": 320,
    "model.windows": [None, 64, 64],
    "objective.mask_rate": 0.3,
    "objective.unigram_bias": False,
    "data.length": 64,
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 2.2e-3,
    "optimizer.warmup": 0.05,
    "optimizer.decay": 0.4,
    "optimizer.weight_decay": 0.01,
    "train.steps": 1200,
    "train.batch_size": 32,
    "train.accumulation": 4,  # Microbatches of 512 tokens are faster on a CPU than the whole batch.
    "train.phases": [],
    "train.dtype": "float32",
}
RECIPE = BASELINE | {
    "model.windows": [None, 4, 4],
    "objective.causal_start": 0.3,
    "objective.mask_rate": 0.4,
    "objective.unigram_bias": True,
    "optimizer.name": "muon",
    "optimizer.learning_rate": 5e-3,
    "optimizer.decay": 0.6,
    "train.steps": 870,
    "train.batch_size": 16,
}
# Shorter runs of the recipe: whole, and without each part. All take about the same time.
SHORT = RECIPE | {"train.steps": 400}
PARTS = {
    "short": SHORT,
    "no-muon": SHORT
    | {"optimizer.name": "adamw", "optimizer.learning_rate": 2.2e-3, "train.steps": 480},
    "no-causal-start": SHORT | {"objective.causal_start": 0, "train.steps": 430},
    "no-windows": SHORT | {"model.windows": BASELINE["model.windows"]},
    "no-unigram-bias": SHORT | {"objective.unigram_bias": False},
    "no-small-batches": SHORT | {"train.batch_size": 32, "train.steps": 230},
}
LARGER = {"model.width": 256, "model.mlp_width": 576}  # This has three times the parameters.
RECIPES = {
    "adamw": BASELINE,
    "recipe": RECIPE,
    **PARTS,
    "larger-adamw": BASELINE | LARGER | {"optimizer.learning_rate": 1.5e-3, "train.steps": 300},
    "larger-recipe": RECIPE | LARGER | {"train.steps": 330},
}
