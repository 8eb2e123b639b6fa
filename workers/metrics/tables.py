"""How near a Markdown table is to another, by two measures from the literature.

RMS is DePlot's relative mapping similarity (Liu et al. 2023). TEDS is PubTabNet's (Zhong et al. 2020).
"""

import math
import re
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Table = list[list[str]]  # the header, then the body's rows
Matrix = NDArray[np.float64]

_CELL_END = re.compile(r"(?<!\\)\|")
_RULE = re.compile(r":?-+:?")
_NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3})+|\d+|(?=\.\d))(?:\.\d*)?(?:e[-+]?\d+)?")
_FURTHEST_TEXT = 0.5
_TIE_BREAK = 1e-9


def read_table(text: str) -> Table:
    """Reads the first table with a rule below its header, or else the first run of lines with pipes."""
    runs = [
        [_cells(line) for line in lines]
        for has_pipes, lines in groupby(text.splitlines(), lambda line: bool(_CELL_END.search(line)))
        if has_pipes
    ]
    ruled = (
        [run[at - 1], *run[at + 1 :]]
        for run in runs
        for at in range(1, len(run))
        if all(map(_RULE.fullmatch, run[at]))
    )
    table = next(ruled, None) or next((run for run in runs if len(run) > 1), [])
    return [row[: len(table[0])] for row in table]  # as Markdown shows it


def _cells(line: str) -> list[str]:
    cells = _CELL_END.split(line.strip().removeprefix("|"))
    cells = cells[:-1] if len(cells) > 1 and not cells[-1] else cells
    return [cell.strip().replace("\\|", "|") for cell in cells]


def rms_f1(predicted: Table, target: Table, rel_tol: float) -> float:
    """Scores the prediction or its transpose, whichever is better."""
    return max(entries_f1(_entries(predicted, turned), _entries(target), rel_tol) for turned in (False, True))


def _entries(table: Table, transposed: bool = False) -> list[tuple[str, str]]:
    """Lists keys and values. With no cell outside the first row and column, the first is the key of all."""
    header, *body = [[cell.lower() for cell in row] for row in table]
    entries = [
        (f"{heading} {row[0]}" if transposed else f"{row[0]} {heading}", cell)
        for row in body
        for heading, cell in zip(header[1:], row[1:], strict=False)
    ]
    return entries or [(header[0], cell) for cell in header[1:] + [row[0] for row in body] or [""]]


def entries_f1(predicted: list[tuple[str, str]], target: list[tuple[str, str]], rel_tol: float) -> float:
    """Returns the F1 of entries, matched one to one by their keys, and among equal keys by their values."""
    from scipy.optimize import linear_sum_assignment

    keys = _text_similarity(*([key for key, _ in entries] for entries in (predicted, target)))
    found, wanted = ([value for _, value in entries] for entries in (predicted, target))
    both = keys * _value_similarity(found, wanted, rel_tol)
    matches = linear_sum_assignment(keys + _TIE_BREAK * both, maximize=True)
    return float(2 * both[matches].sum() / (len(predicted) + len(target)))


def _distances(some: list[str], others: list[str]) -> Matrix:
    from rapidfuzz import process
    from rapidfuzz.distance import Levenshtein

    return np.asarray(process.cdist(some, others, scorer=Levenshtein.normalized_distance, dtype=np.float64))


def _text_similarity(some: list[str], others: list[str]) -> Matrix:
    distances = _distances(some, others)
    return np.where(distances < _FURTHEST_TEXT, 1 - distances, 0)


def _value_similarity(predicted: list[str], target: list[str], rel_tol: float) -> Matrix:
    found = np.array([[_number(cell)] for cell in predicted])
    wanted = np.array([_number(cell) for cell in target])
    with np.errstate(all="ignore"):
        errors = abs(found - wanted) / abs(wanted)
    of_numbers = np.where(found == wanted, 1, np.where(errors < rel_tol, 1 - errors, 0))
    return np.where(np.isnan(found) | np.isnan(wanted), _text_similarity(predicted, target), of_numbers)


def _number(cell: str) -> float:
    text = re.sub(r"^(-?)[$€£]", r"\1", cell.replace("\N{MINUS SIGN}", "-")).removesuffix("%").strip()
    return float(text.replace(",", "")) if _NUMBER.fullmatch(text) else math.nan


class _Node(NamedTuple):
    tag: str
    text: str
    first: int  # the index of its leftmost leaf, in post-order


def teds(predicted: Table, target: Table) -> float:
    if predicted == target:
        return 1
    tree, other = _post_order(predicted), _post_order(target)
    return max(0.0, 1 - _edit_distance(tree, other) / (max(len(tree), len(other)) - 1))


def _post_order(table: Table) -> list[_Node]:
    nodes: list[_Node] = []
    for tag, rows in (("thead", table[:1]), ("tbody", table[1:])):
        section = len(nodes)
        for row in rows:
            start = len(nodes)
            nodes += [_Node("td", cell, start + index) for index, cell in enumerate(row)]
            nodes.append(_Node("tr", "", start))
        if rows:
            nodes.append(_Node(tag, "", section))
    return [*nodes, _Node("table", "", 0)]


def _edit_distance(tree: list[_Node], other: list[_Node]) -> float:
    """Runs Zhang and Shasha's algorithm, which on flat trees is about twice as fast as the apted package."""
    same_tag = np.equal.outer([node.tag for node in tree], [node.tag for node in other])
    # trees[x][y] becomes the distance between two subtrees. It starts as the cost of renaming their roots.
    renaming = _distances([node.text for node in tree], [node.text for node in other])
    trees = np.where(same_tag, renaming, 1).tolist()
    other_roots = _keyroots(other)
    for root in _keyroots(tree):
        for other_root in other_roots:
            left, right = tree[root].first, other[other_root].first
            if (left, right) == (root, other_root):
                continue
            forests = [[float(count) for count in range(other_root - right + 2)]]
            for x in range(left, root + 1):
                node, above, row = tree[x], forests[-1], [x - left + 1.0]
                for y in range(right, other_root + 1):
                    peer, at = other[y], y - right
                    unmatched = min(above[at + 1], row[at]) + 1
                    if (node.first, peer.first) == (left, right):
                        trees[x][y] = best = min(unmatched, above[at] + trees[x][y])
                    else:
                        best = min(unmatched, forests[node.first - left][peer.first - right] + trees[x][y])
                    row.append(best)
                forests.append(row)
    return float(trees[-1][-1])


def _keyroots(nodes: list[_Node]) -> list[int]:
    """Lists the highest node above each leftmost leaf."""
    return sorted({node.first: index for index, node in enumerate(nodes)}.values())
