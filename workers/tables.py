"""How near a Markdown table is to another, by two measures from the literature.

RMS is DePlot's relative mapping similarity (Liu et al. 2023). TEDS is PubTabNet's (Zhong et al. 2020).
"""

import math
import re
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

Table = list[list[str]]  # the header, then the body's rows

_CELL_END = re.compile(r"(?<!\\)\|")
_RULE = re.compile(r":?-+:?")
_NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3})+|\d+|(?=\.\d))(?:\.\d*)?(?:e[-+]?\d+)?")
_FURTHEST_TEXT = 0.5


def read_table(text: str) -> Table:
    """The first run of two or more lines with pipes in them; empty if there is none."""
    rows: Table = []
    for line in [*text.splitlines(), ""]:
        if _CELL_END.search(line):
            cells = _CELL_END.split(line.strip().removeprefix("|"))
            cells = cells[:-1] if len(cells) > 1 and not cells[-1] else cells
            rows.append([cell.strip().replace("\\|", "|") for cell in cells])
        elif len(rows) > 1:
            return rows[:1] + rows[2 if all(map(_RULE.fullmatch, rows[1])) else 1 :]
        else:
            rows = []
    return []


def rms_f1(predicted: Table, target: Table, rel_tol: float) -> float:
    """Of the prediction or of its transpose, whichever is better."""
    transposed = [list(column) for column in zip_longest(*predicted, fillvalue="")]
    return max(entries_f1(_entries(one), _entries(target), rel_tol) for one in (predicted, transposed))


def _entries(table: Table) -> list[tuple[str, str]]:
    return [
        (f"{row[0]} {heading}".lower(), cell.lower())
        for row in table[1:]
        for heading, cell in zip_longest(table[0][1:], row[1:], fillvalue="")
    ]


def entries_f1(predicted: list[tuple[str, str]], target: list[tuple[str, str]], rel_tol: float) -> float:
    """Of keys with their values, matched one to one by their keys."""
    from scipy.optimize import linear_sum_assignment

    if not (predicted and target):
        return float(predicted == target)
    keys = np.array([[_text_likeness(one, other) for other, _ in target] for one, _ in predicted])
    total = sum(
        keys[i, j] * _value_likeness(predicted[i][1], target[j][1], rel_tol)
        for i, j in zip(*linear_sum_assignment(keys, maximize=True), strict=True)
    )
    return float(2 * total / (len(predicted) + len(target)))


def _distance(one: str, other: str) -> float:
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.normalized_distance(one, other)


def _text_likeness(one: str, other: str) -> float:
    return 1 - distance if (distance := _distance(one, other)) < _FURTHEST_TEXT else 0


def _value_likeness(predicted: str, target: str, rel_tol: float) -> float:
    found, wanted = _number(predicted), _number(target)
    if found is None or wanted is None:
        return _text_likeness(predicted, target)
    if found == wanted:
        return 1
    error = abs(found - wanted) / abs(wanted) if wanted else math.inf
    return 1 - error if error < rel_tol else 0


def _number(cell: str) -> float | None:
    text = re.sub(r"^(-?)[$€£]", r"\1", cell.replace("\N{MINUS SIGN}", "-")).removesuffix("%").strip()
    return float(text.replace(",", "")) if _NUMBER.fullmatch(text) else None


class _Node(NamedTuple):
    tag: str
    text: str
    first: int  # the index of its leftmost leaf, in post-order


def teds(predicted: Table, target: Table) -> float:
    one, other = _post_order(predicted), _post_order(target)
    return max(0.0, 1 - _edit_distance(one, other) / (max(len(one), len(other)) - 1))


def _post_order(table: Table) -> list[_Node]:
    nodes: list[_Node] = []
    for tag, rows in (("thead", table[:1]), ("tbody", table[1:])):
        section = len(nodes)
        for row in rows:
            start = len(nodes)
            nodes += [_Node("td", cell, start + index) for index, cell in enumerate(row)]
            nodes.append(_Node("tr", "", start))
        nodes += [_Node(tag, "", section)] * bool(rows)
    return [*nodes, _Node("table", "", 0)]


def _edit_distance(one: list[_Node], other: list[_Node]) -> float:
    """Zhang and Shasha's algorithm. `trees[x][y]` is the distance between the trees below two nodes."""
    trees = [[0.0] * len(other) for _ in one]
    other_tops = _tops(other)
    for top in _tops(one):
        for other_top in other_tops:
            left, right = one[top].first, other[other_top].first
            forests = [[float(count) for count in range(other_top - right + 2)]]
            for x in range(left, top + 1):
                node, above, row = one[x], forests[-1], [x - left + 1.0]
                for y in range(right, other_top + 1):
                    peer, at = other[y], y - right
                    unmatched = min(above[at + 1], row[at]) + 1
                    if (node.first, peer.first) == (left, right):
                        renaming = _distance(node.text, peer.text) if node.tag == peer.tag else 1
                        trees[x][y] = best = min(unmatched, above[at] + renaming)
                    else:
                        best = min(unmatched, forests[node.first - left][peer.first - right] + trees[x][y])
                    row.append(best)
                forests.append(row)
    return trees[-1][-1]


def _tops(nodes: list[_Node]) -> list[int]:
    """The highest node above each leftmost leaf."""
    return sorted({node.first: index for index, node in enumerate(nodes)}.values())
