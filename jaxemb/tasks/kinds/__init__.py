"""The kinds of task. Adding one takes its file and a line of `KINDS`."""

import dataclasses

from jaxemb.checkpoint.stored import StoredModel, TaskModel
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.errors import ModelError
from jaxemb.tasks.kinds.classification import Classification
from jaxemb.tasks.kinds.coreference import Coreference
from jaxemb.tasks.kinds.kind import Kind
from jaxemb.tasks.kinds.multilabel import Multilabel
from jaxemb.tasks.kinds.multiple_choice import MultipleChoice
from jaxemb.tasks.kinds.question_answering import QuestionAnswering
from jaxemb.tasks.kinds.regression import Regression
from jaxemb.tasks.kinds.tagging import Tagging

KINDS: dict[str, type[Kind]] = {
    "classification": Classification,
    "multilabel": Multilabel,
    "regression": Regression,
    "tagging": Tagging,
    "question_answering": QuestionAnswering,
    "multiple_choice": MultipleChoice,
    "coreference": Coreference,
}
DEFAULT_KIND = "classification"


def with_kind(spec: TaskSpec) -> TaskSpec:
    """A published head names no kind. It gets the first that has its class in transformers."""
    fitting = (name for name, kind in KINDS.items() if kind.hub_class == spec.hub_class)
    name = spec.kind or next(fitting, None)
    if name not in KINDS:
        raise ModelError(
            f"The model's head is for {spec.name}, which this version of jaxemb does not know."
            f" It knows {', '.join(KINDS)}."
        )
    return spec.replace(kind=name)


def kind_of(spec: TaskSpec) -> type[Kind]:
    return KINDS[str(spec.kind)]


def as_task_model(model: StoredModel | TaskModel, name: str) -> TaskModel:
    """Any model that was read from disk, with its kind named. It must have a task's head."""
    if isinstance(model, TaskModel):
        return dataclasses.replace(model, spec=with_kind(model.spec))
    if not model.task:
        translates = model.vocabulary and model.vocabulary.target
        raise ModelError(
            f"{name} has no head for a task that jaxemb knows. Train one with `jaxemb finetune`."
            + (" To translate with it, call `jaxemb.translate` in Python." if translates else "")
        )
    return TaskModel(with_kind(model.task), model.params["heads"], model)
