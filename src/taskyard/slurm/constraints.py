"""Convert Slurm's --constraint into the labels that a job asks for."""

import re
from collections.abc import Iterable

from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.text import quoted
from taskyard.slurm.options import unsupported

Label = tuple[str, str]
_Choices = list[dict[str, str]]  # sets of labels, of which a worker must have one whole
_MOST_CHOICES = 64
_LONGEST = 1000


def labels_for(text: str, offered: Iterable[Label], nodes: int) -> dict[str, str]:
    """Return the labels for a constraint such as `ssd&(a100|h100)`, given the labels that the workers have."""
    if len(text) > _LONGEST:
        raise TooLarge(f"--constraint: {quoted(text)} is past the limit of {_LONGEST:,} characters. Shorten it.")
    plain = re.sub(rf"\*{nodes}(?![0-9])", "", text)  # a count of all the nodes adds nothing
    if re.search(r"[*!]", plain) or (nodes > 1 and re.search(r"\[.*\|", plain)):
        raise unsupported(f"--constraint={quoted(text)}", "Join features with & and |, which hold for every node.")
    tokens = [token.strip() for token in re.findall(r"[][()&|,]|[^][()&|,]+", plain) if token.strip()]
    choices = _parse(tokens, _meanings([token for token in tokens if token not in "[]()&|,"], sorted(set(offered))))
    if choices is None:
        raise BadInput(f"--constraint: {quoted(text)} is not well formed. Write it like ssd&(a100|h100).")
    if not choices:
        raise BadInput(f"--constraint: no worker can meet {quoted(text)}, since a label has only one value. Use |.")
    common = {key: value for key, value in choices[0].items() if all(each.get(key) == value for each in choices)}
    rests = [[label for label in each.items() if label[0] not in common] for each in choices]
    if not all(rests):
        return common
    key = rests[0][0][0]
    is_one_key = all(len(rest) == 1 and rest[0][0] == key and "=" not in rest[0][1] for rest in rests)
    texts = (rest[0][1] if is_one_key else "&".join(map("=".join, rest)) for rest in rests)
    return common | {key: "|".join(texts).removeprefix(f"{key}=")}


def labels_named(feature: str, offered: Iterable[Label]) -> list[Label]:
    """Return the labels that a feature stands for: KEY=VALUE, or else those that have it as their key or value."""
    key, equals, value = feature.partition("=")
    return [(key, value)] if equals else [label for label in offered if feature in label]


def _meanings(features: list[str], offered: list[Label]) -> dict[str, _Choices]:
    """Return the labels that each feature stands for, which are none if no worker has it."""
    return {feature: [dict([label]) for label in labels_named(feature, offered)] for feature in features}


def _parse(tokens: list[str], meanings: dict[str, _Choices]) -> _Choices | None:
    """Parse a constraint, or return None if it is not well formed. As in Slurm, & and | apply from left to right.

    A feature that no worker has is refused, unless there is a choice without it.
    """
    outer: list[tuple[_Choices, str]] = []  # for each open bracket: what came before it, and the operator between
    choices: _Choices = [{}]
    operator = "&"  # empty after an operand
    for token in tokens:
        if operator and token in ("(", "["):
            outer.append((choices, operator))
            choices, operator = [{}], "&"
        elif not operator and token in ("&", "|", ","):
            operator = token
        elif not operator and token in (")", "]") and outer:
            choices = _joined(*outer.pop(), choices)
        elif operator and token in meanings:
            choices, operator = _joined(choices, operator, meanings[token]), ""
        else:
            return None
    if outer or (operator and tokens):
        return None
    if not choices and (unknown := [feature for feature, labels in meanings.items() if not labels]):
        raise BadInput(
            f"--constraint: no worker has the feature {' or '.join(map(quoted, unknown))} as the name or the value of"
            " a label.\nStart one with such a --label, or override the option with --constraint=''."
        )
    return choices


def _joined(left: _Choices, operator: str, right: _Choices) -> _Choices:
    """Join two constraints by an operator. A choice that needs two values of one label is dropped."""
    if operator == "|":
        joined = left + [each for each in right if each not in left]
    else:
        joined = [one | other for one in left for other in right if one | other == other | one]
    if len(joined) > _MOST_CHOICES:
        raise TooLarge(f"--constraint is past the limit of {_MOST_CHOICES} choices. Simplify it.")
    return joined
