"""The kinds of task."""

from jaxemb.tasks.kinds.answers import QuestionAnswering
from jaxemb.tasks.kinds.base import Kind
from jaxemb.tasks.kinds.tagging import Tagging
from jaxemb.tasks.kinds.texts import Classification, MultipleChoice, Regression

KINDS: dict[str, type[Kind]] = {
    "classification": Classification,
    "regression": Regression,
    "multiple_choice": MultipleChoice,
    "tagging": Tagging,
    "question_answering": QuestionAnswering,
}
