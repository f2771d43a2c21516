"""What a reader is asked for, and how it tells the parts of a data set apart."""

import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from selfreg_ray.data.listing import stem
from selfreg_ray.data.questions import Question
from selfreg_ray.spec.schema import Source

ALL = "all"
_PARTS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "t10k"),
    "extra": ("extra",),
}
_PART_OF_WORD = {word: part for part, words in _PARTS.items() for word in words}


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"t10k|[A-Z]?[a-z]+|[A-Z]+", name)]


def part_of(path: str) -> str | None:
    """train, val, test or extra, if the name says so: `mnist_m_train`, `val2017`, `trainA`."""
    found = {_PART_OF_WORD.get(word) for word in words_of(posixpath.basename(path))}
    return next((part for part in _PARTS if part in found), None)


def is_part(name: str) -> bool:
    """Whether it names a part and says nothing else."""
    return name.strip().lower() in _PART_OF_WORD


def parts_among(names: Collection[str]) -> list[str]:
    """Those that differ from another only in their part. `bullet_train` and `test_tube` do not."""
    rest = {n: tuple(w for w in words_of(n) if w not in _PART_OF_WORD) for n in names if part_of(n)}
    return [
        name
        for name in rest
        if any(rest[name] == rest[other] and part_of(name) != part_of(other) for other in rest)
    ]


@dataclass(frozen=True)
class Request:
    source: Source
    # The part that suits the set's role: train, val or test.
    usual_part: str
    labelled: bool
    # The classes of a trained model, to which COCO's many are cut down.
    known_classes: Sequence[str] | None = None

    @property
    def part(self) -> str:
        return self.source.split or self.usual_part

    def matching(self, names: Collection[str]) -> list[str]:
        """Those that are the wanted part. Sets without a public test part are scored on val."""
        wanted = part_of(self.part)
        return (
            [name for name in names if self.part in (name, stem(name))]
            or [name for name in names if wanted and part_of(name) == wanted]
            or [name for name in names if self.part == "test" and part_of(name) == "val"]
        )

    def pick(self, names: Collection[str], where: str) -> str:
        found = self.matching(names)
        if len(found) != 1:
            readings = {f"the part {name}": {"split": name} for name in sorted(found or names)}
            raise Question(f"{where} has no single '{self.part}' part", readings)
        return found[0]
