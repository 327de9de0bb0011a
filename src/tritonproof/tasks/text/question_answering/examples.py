"""Read questions from SQuAD's nested JSON or from flat records, or make them up from a seed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from tritonproof.data.json_files import read_json
from tritonproof.data.records import Record
from tritonproof.disk_lists import spooled
from tritonproof.tasks.codec import Random
from tritonproof.tasks.sample_text import SAMPLES, random_text

COLUMNS = ("question", "context", "answers", "answer", "is_impossible", "id")


@dataclass(frozen=True, slots=True)
class Question:
    """This is one example: a question, the passage that it is about, and any known answers."""

    id: str
    question: str
    context: str
    # None when unlabelled, and empty when the context holds no answer.
    answers: tuple[str, ...] | None = None
    # Whether it comes from a SQuAD v2 set, where "no answer" is a valid reply.
    version_2: bool = False

    @property
    def labelled(self) -> bool:
        return self.answers is not None

    @property
    def cluster(self) -> str:
        return self.context

    @property
    def summary(self) -> str:
        return self.question


def read_questions(records: Iterable[Record]) -> Sequence[Question]:
    """Return the questions in the records. One with no answer marks them all as SQuAD v2."""
    versions = set()

    def found() -> Iterator[tuple[Record, str]]:
        for record in records:
            # MRQA's files start with a line about the data set.
            if record.fields.keys() != {"header"}:
                versions.add(str(record.fields.get("version", "")).lower().lstrip("v"))
                yield from _questions_in(record)

    questions = spooled(_question(*pair, number) for number, pair in enumerate(found(), 1))
    if versions & {"2", "2.0"} or any(question.answers == () for question in questions):
        return spooled(replace(question, version_2=True) for question in questions)
    return questions


def _question(item: Record, context: str, number: int) -> Question:
    name = str(item.fields.get("qid") or item.identifier(number))
    return Question(name, item.text("question"), context, _answers(item))


def _questions_in(record: Record) -> Iterator[tuple[Record, str]]:
    if "question" not in record.fields:
        for level in ("data", "paragraphs"):
            if level in record.fields:
                for child in record.children(level):
                    yield from _questions_in(child)
                return
        if "qas" in record.fields:
            yield from ((item, record.text("context")) for item in record.children("qas"))
            return
    yield record, record.text("context")


def _answers(record: Record) -> tuple[str, ...] | None:
    if str(record.fields.get("is_impossible")).lower() in ("true", "1", "yes"):
        return ()
    given = record.value("answers", "answer")
    if given is None:
        return None
    return tuple(text for text in _answer_texts(given, record) if text.strip())


def _answer_texts(value: object, record: Record, depth: int = 0) -> list[str]:
    """SQuAD has a list of {text}, `datasets` has {text: list}, and people write plain text."""
    if isinstance(value, str | int) and not isinstance(value, bool):
        return [str(value)]
    if isinstance(value, list) and depth < 3:
        return [text for item in value for text in _answer_texts(item, record, depth + 1)]
    if isinstance(value, Mapping) and depth < 3:
        fields = Record.of(value, record.where).fields
        if "text" in fields:
            return _answer_texts(fields["text"], record, depth + 1)
    raise record.mistake(
        f"cannot read the answer {value!r:.60}. Give quoted text, a list of texts, or "
        'objects with a "text" field.'
    )


@cache
def sample_questions() -> Sequence[Question]:
    """Return the labelled questions that come with the package."""
    return read_questions(read_json(SAMPLES / "question-answering.json"))


def generated_questions(count: int, random: Random) -> list[Question]:
    """Make up unlabelled questions of random words. A few are long enough for several windows."""
    sizes = (2 ** random.uniform(3, 9, count)).astype(int)
    return [
        Question(f"generated-{number}", f"{random_text(8, random)}?", random_text(size, random))
        for number, size in enumerate(sizes.tolist(), 1)
    ]
