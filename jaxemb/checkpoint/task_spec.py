"""What a model fine-tuned for a task stores beside its parameters."""

from typing import Literal

from pydantic import Field

from jaxemb.config import Config
from jaxemb.formats.records import RecordOptions
from jaxemb.models.bilstm import BiLSTMConfig

TaskKind = Literal[
    "classification", "regression", "tagging", "question_answering", "multiple_choice"
]
TASK_HEADS = ("task", "crf", "mix", "bilstm")


class TaskSpec(Config):
    kind: TaskKind
    labels: tuple[str, ...] = ()
    length: int = Field(ge=8, le=65_536)
    """The most tokens that the model reads at once, markers included."""
    pairs: bool | None = None
    """Whether an example has two texts. A published model does not say."""
    predicates: bool = False
    crf: bool = False
    no_answer: bool = False
    """Whether a question may have no answer."""
    activation: Literal["tanh", "relu", "gelu"] | None = None
    """Of the head's hidden layer, if it has one."""
    bias: bool = True
    columns: RecordOptions = RecordOptions()
    """Where training found things. Later files are tried the same way first."""
    bilstm: BiLSTMConfig | None = None
    """The task model above frozen features. Without one, the head is on the language model."""
    words: tuple[str, ...] = ()
    """The words that the BiLSTM learns a vector for."""
    static_words: tuple[str, ...] = ()
    """The words that it has a GloVe or word2vec vector for."""

    @property
    def outputs(self) -> int:
        """Scores at each place: one for each label, for a start and an end, or else just one."""
        return 2 if self.kind == "question_answering" else len(self.labels) or 1
