"""Refuse the rows and cells of a spreadsheet that are for people to read, and would make wrong tasks."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from taskyard.model.command.spec import Table
from taskyard.model.text import quoted

_NUMBER = re.compile(r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+(?:[. \xa0\u202f][0-9]{3})*,[0-9]+(?:[eE][-+]?[0-9]+|\s?[%€£$])?")
_GROUPED_DIGITS = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:[,'\u2019 \xa0\u202f][0-9]{3})+(?:\.[0-9]+)?")
_GROUPED_BY_POINTS = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:\.[0-9]{3})+")
_FRACTION_WITH_COMMA = re.compile(r"[-+]?[0-9]+,(?:0[0-9]|0[0-9]{3,}|[0-9]+[eE][-+]?[0-9]+)|[-+]?0,0[0-9]+")
_FORMULA_ERROR = re.compile(r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!)")
_TOTAL = re.compile(r"(?i)(?:grand |sub-?)?(?:totals?|totale|totaal|totalt|summe|gesamt|合计|合計):?")
_SUBTOTAL = re.compile(r"(?i)sub-?totals?:?")
_SUMMARY = re.compile(r"(?i)(?:sum|average|avg|mean|count):?")  # these are also values that a program may take
_IN_PLACE_OF_A_NUMBER = re.compile(r"(?i)none|null|nil|na|n/a|nan|-?inf|auto|default|all|max|full|true|false|off|no")
_BRACKETED = re.compile(r"\(\D.*\)|\[\D.*\]")
_SYMBOL = r"(?:[nµμumckKMGT]?(?:[smglLMVAWJ]|Hz|Pa|i?B|bp|mol)|min|h|sec|seconds|minutes|hours|days|years|%|°[CF]?|K)"
_UNIT = re.compile(rf"{_SYMBOL}(?:/{_SYMBOL})?")
_SAMPLE_ROWS = 1000  # how many rows show what a column holds


def doubts(table: Table, lines: Sequence[int], used: list[int], delimiter: str) -> Iterator[str]:
    """Yield what looks wrong and how to fix it, each beginning with its line.

    `lines` has the line number of each row. The command reads the `used` columns.
    """
    columns, rows = table.columns, table.rows
    if _is_units(rows[0], list(rows[1 : _SAMPLE_ROWS + 1])):
        yield f"line {lines[0]}, looks like a row of units and not a task: {_shown(rows[0])}.\nDelete that row"
    if len(rows) > 1 and (kind := _kind_of_footer(rows, used)):
        yield f"line {lines[-1]}, looks like {kind} and not a task: {_shown(rows[-1])}.\nDelete that row"
    names = [name.casefold() for name in columns]
    sample = list(rows[:_SAMPLE_ROWS])
    suspects = [(at, pattern, problem) for at in used for pattern, problem in _suspects(sample, at, delimiter)]
    for line, cells in zip(lines, rows, strict=True):
        if (
            len(columns) > 1
            and cells[used[0]].casefold() == names[used[0]]
            and all(cells[at].casefold() == names[at] for at in used)
        ):
            yield f"line {line}, repeats the names of the columns.\nDelete that row"
        if _SUBTOTAL.fullmatch(cells[0]):
            yield f"line {line}, looks like a total and not a task: {_shown(cells)}.\nDelete that row"
        for at, pattern, problem in suspects:
            if pattern.fullmatch(cells[at]):
                yield f"line {line}, has {quoted(cells[at])} for {quoted(columns[at])}, which looks like {problem}"


def _suspects(rows: list[list[str]], at: int, delimiter: str) -> Iterator[tuple[re.Pattern[str], str]]:
    """Yield the patterns that no cell of this column should match, each with what it means and the remedy."""
    cells = [row[at] for row in rows if row[at]]
    remedy = "Write numbers like 0.1 and 1000"
    yield _FORMULA_ERROR, "a spreadsheet's error.\nFix its formula"
    if delimiter != ",":
        yield _DECIMAL_COMMA, f"a number with a decimal comma.\n{remedy}"
    else:  # where "0,1" had to be quoted, and is more often a list
        yield _FRACTION_WITH_COMMA, f"a number with a decimal comma.\n{remedy}"
    are_numbers = (_NUMBER.fullmatch(cell) or _GROUPED_DIGITS.fullmatch(cell) for cell in cells)
    if any(map(_NUMBER.fullmatch, cells)) and all(are_numbers):
        yield _GROUPED_DIGITS, f"a number with thousands separators.\n{remedy}"
    others = [cell for cell in cells if not _GROUPED_BY_POINTS.fullmatch(cell)]
    if delimiter == ";" and others and all(re.fullmatch("-?[0-9]{1,3}", cell) for cell in others):
        yield _GROUPED_BY_POINTS, f"a number with thousands separators.\n{remedy}"


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def _shown(cells: list[str]) -> str:
    """Quote a row for an error message."""
    return quoted(", ".join(cell for cell in cells if cell))


def _numeric_columns(rows: list[list[str]]) -> set[int]:
    """Return the columns that have a number, and in which any other cell is empty or has a decimal comma."""
    return {at for at, cells in enumerate(zip(*rows, strict=True)) if _is_numeric(cells)}


def _is_numeric(cells: tuple[str, ...]) -> bool:
    are_allowed = (not cell or _NUMBER.fullmatch(cell) or _DECIMAL_COMMA.fullmatch(cell) for cell in cells)
    return any(map(_NUMBER.fullmatch, cells)) and all(are_allowed)


def _is_units(first: list[str], others: list[list[str]]) -> bool:
    """Return whether the first row looks like a row of units: it has words above the columns of numbers."""
    numeric = _numeric_columns(others)
    above_numbers = [first[at] for at in numeric if first[at]]
    if not above_numbers or any(re.match(r"[-+.]?[0-9](?!/)", cell) for cell in above_numbers):
        return False
    if all(map(_IN_PLACE_OF_A_NUMBER.fullmatch, above_numbers)):
        return False
    rest = [cell for at, cell in enumerate(first) if at not in numeric]
    if len(above_numbers) > 1 or _BRACKETED.fullmatch(above_numbers[0]) or _UNIT.fullmatch(above_numbers[0]):
        return True
    return len(first) > 1 and all(re.fullmatch(r"(?i)-?|units?:?", cell) for cell in rest)


def _kind_of_footer(rows: Sequence[list[str]], used: list[int]) -> str | None:
    """Return "a total" or "a note" if the last row looks like one, and None if it looks like a task."""
    last, others = rows[-1], len(rows) - 1
    sample = list(rows[: min(others, _SAMPLE_ROWS)])
    numeric = _numeric_columns(sample)
    filled = [at for at, cell in enumerate(last) if cell]
    gaps = [at for at, cell in enumerate(last) if not cell and all(cells[at] for cells in sample)]
    if not filled:
        return None
    label = last[filled[0]]
    if _TOTAL.fullmatch(label) and all(cells[filled[0]] != label for cells in sample):
        return "a total"
    is_out_of_place = bool(gaps) or (filled[0] in numeric and not _NUMBER.fullmatch(label))
    if is_out_of_place and _SUMMARY.fullmatch(label):
        return "a total"
    first_word = label.partition(" ")[0]
    is_labelled = _TOTAL.fullmatch(first_word) or _SUMMARY.fullmatch(first_word)
    summed = numeric if is_out_of_place or is_labelled else ()  # each takes a pass over all rows
    figures = [(float(last[at]), _numbers(rows, at)) for at in summed if _NUMBER.fullmatch(last[at])]
    if figures and is_out_of_place and others > 2 and all(_is_sum(*each) for each in figures):
        return "a total"
    by_chance = others < 3 and not _TOTAL.fullmatch(first_word)  # as with the values 1, 2 and 3
    if figures and is_labelled and not by_chance and all(_is_sum(*each) or _is_mean(*each) for each in figures):
        return "a total"
    if len(filled) == 1 and " " in label and set(gaps) & set(used) and (len(gaps) > 1 or is_out_of_place):
        return "a note"
    return None


def _numbers(rows: Sequence[list[str]], at: int) -> list[float]:
    """Return the numbers in the column at position `at`, without that of the last row."""
    return [float(cells[at]) for cells in islice(rows, len(rows) - 1) if _NUMBER.fullmatch(cells[at])]


def _is_sum(total: float, numbers: list[float]) -> bool:
    """Return whether `total` is the sum of the numbers, and is not itself one of them."""
    return total not in numbers and math.isclose(total, sum(numbers), rel_tol=1e-6)


def _is_mean(mean: float, numbers: list[float]) -> bool:
    """Return whether `mean` is about the average of numbers that are not all equal."""
    return len(set(numbers)) > 1 and math.isclose(mean, sum(numbers) / len(numbers), rel_tol=1e-3)
