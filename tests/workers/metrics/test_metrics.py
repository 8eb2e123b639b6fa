import random

import pytest
from apted import APTED, Config
from rapidfuzz.distance import Levenshtein

from workers.data.example import Example
from workers.errors import InputError
from workers.generation import metric_set
from workers.generation.metric_set import MetricSet
from workers.metrics.tables import entries_f1, read_table, rms_f1, teds
from workers.sections import Metric


def score(name, answer, reference="?", **options):
    example = Example((), "?", reference, columns={"x": [1], "pattern": "a column", "size": 9})
    (value,) = MetricSet([Metric(name=name, **options)]).scores([example], [answer])[name]
    return value


def apply(monkeypatch, function):
    monkeypatch.setattr(metric_set, "_load", lambda _: function)
    example = Example((), "1", "3", columns={"answers": "4"})
    return MetricSet([Metric(name="mine", function="any:mine")]).scores([example], ["2"])["mine"]


@pytest.mark.parametrize(("answer", "matches"), [("yes", 1), (" yes\n", 1), ("Yes", 0), ("yes.", 0), ("", 0)])
def test_exact_match_forgives_only_surrounding_space(answer, matches):
    assert score("exact_match", answer, "yes") == matches


@pytest.mark.parametrize(
    ("answer", "reference", "matches"),
    [
        ("3 and 4 make 7.", "3 + 4 = 7\n#### 7", 1),
        ("7, or maybe 8", "7", 0),
        ("It costs $1,234.50", "1234.5", 1),
        ("1,2,3", "3", 1),
        ("18.0", "18", 1),
        ("about .5", "0.5", 1),
        ("so...5", "5", 1),
        ("-5", "5", 0),
        ("a loss of -$5", "\N{MINUS SIGN}5", 1),
        ("pages 10-12", "12", 1),
        ("12345678901234567891", "12345678901234567890", 0),
        ("no idea", "none", 0),
    ],
)
def test_numeric_match_compares_the_last_numbers(answer, reference, matches):
    assert score("numeric_match", answer, reference) == matches


@pytest.mark.parametrize(
    ("answer", "valid"),
    [
        (' {"a": [1]}\n', 1),
        ("7", 1),
        ("{'a': 1}", 0),
        ('{"a": 1} ok', 0),
        ("NaN", 0),
        ("", 0),
        ("[" * 10**5, 0),
    ],
    ids=lambda value: str(value)[:12],
)
def test_valid_json_is_strict(answer, valid):
    assert score("valid_json", answer) == valid


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def corect(prompts, completions): ...", r"has no function correct. Did you mean corect\?"),
        ("import missing_library", "scores.py line 1: ModuleNotFoundError"),
        ("def correct(:", "SyntaxError"),
    ],
)
def test_a_function_that_cannot_be_loaded_is_reported(tmp_path, source, message):
    (tmp_path / "scores.py").write_text(source)
    with pytest.raises(InputError, match=message):
        score("correct", "", function=f"{tmp_path}/scores.py:correct")


def test_a_function_keeps_its_files_imports_and_helpers(tmp_path):
    (tmp_path / "scores.py").write_text(
        "import math\nfrom dataclasses import dataclass\n@dataclass\nclass Scale:\n    by: 'int' = 2\n"
        "def correct(prompts, completions, size):\n    return [math.sqrt(n) * Scale().by for n in size]\n"
    )
    assert score("correct", "!", function=f"{tmp_path}/scores.py:correct") == 6


@pytest.mark.parametrize(
    "function",
    [
        lambda prompts, completions: map(int, completions),
        lambda completions, references: map(int, completions),
        lambda references, completions: map(int, completions),
        lambda completions: map(int, completions),
        lambda **lists: map(int, lists["completions"]),
        lambda questions, answers, references: map(int, answers),
        lambda prompts, answers, **columns: map(int, answers),
        lambda *lists: map(int, lists[1]),
    ],
)
def test_a_function_gets_the_answers_whatever_its_signature(monkeypatch, function):
    assert apply(monkeypatch, function) == [2]


def test_a_function_is_never_given_the_answers_as_its_references(monkeypatch):
    with pytest.raises(InputError, match="references, prompts, completions by name"):
        apply(monkeypatch, lambda replies, references: [1])


def test_a_pattern_may_match_anywhere_unless_it_is_anchored():
    assert [score("regex", "so 12.", pattern=pattern) for pattern in (r"\d+", r"^\d+$")] == [1, 0]


def test_a_missing_reference_is_no_match_for_an_empty_answer():
    with pytest.raises(InputError, match="exact_match compares with a reference, and the prompt"):
        score("exact_match", "", "")


def markdown(*rows):
    lines = ["| " + " | ".join(row.split()) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0].split()) + "|", *lines[1:]])


TARGET = markdown("x y", "10 100", "20 200")


@pytest.mark.parametrize(
    ("rows", "rms", "tree"),
    [
        (("x y", "10 100", "20 200"), 1, 1),
        (("x y", "10 102", "20 200"), 0.99, 0.9697),
        (("x y", "10 120", "20 200"), 0.5, 0.9697),
        (("x y", "20 200", "10 100"), 1, None),
        (("x 10 20", "y 100 200"), 1, None),
        (("x y", "10 200", "20 100"), 0, None),
        (("x y", "10 100"), 0.6667, 0.7273),
        (("x y", "10 100", "20 200", "30 300"), 0.8, None),
    ],
)
def test_tables_get_the_known_values(rows, rms, tree):
    tables = read_table(markdown(*rows)), read_table(TARGET)
    assert rms_f1(*tables, 0.1) == pytest.approx(rms, abs=5e-5)
    assert tree is None or teds(*tables) == pytest.approx(tree, abs=5e-5)
    assert score("table", markdown(*rows), TARGET) == pytest.approx((rms + teds(*tables)) / 2, abs=5e-5)


def test_deplots_published_case():
    predicted, target = (
        [("title", "t"), ("1999 a", a), ("1999 b", b)] for a, b in (("202", "0"), ("200", "158"))
    )
    assert entries_f1(predicted, target, 0.1) == pytest.approx(1.99 / 3)


def test_the_tolerance_is_a_setting_and_text_that_is_no_table_scores_0():
    near = markdown("x y", "10 120", "20 200")
    assert score("table", near, TARGET, rel_tol=0.5) - score("table", near, TARGET) == pytest.approx(0.2)
    assert [score("table", text, TARGET) for text in ("", "10 100", "either | or")] == [0, 0, 0]


@pytest.mark.parametrize(
    "text",
    [
        f"Here it is:\n```markdown\n{TARGET}\n```\nDone.",
        "x|y\r\n:-:|--:\r\n10|100\r\n20|200",
        f"Columns: x | y\n{TARGET}",
        "|x|y|\n|10|100|\n|20|200|",
    ],
)
def test_a_table_is_found_however_it_is_written(text):
    assert score("table", text, TARGET) == 1


def test_the_tree_distance_equals_apteds():
    class Costs(Config):
        def rename(self, one, other):
            return 1 if one[0] != other[0] else Levenshtein.normalized_distance(one[1], other[1])

        def children(self, node):
            return node[2]

    def tree(table):
        rows = [("tr", "", [("td", cell, []) for cell in row]) for row in table]
        return ("table", "", [("thead", "", rows[:1]), ("tbody", "", rows[1:])])

    draw = random.Random(0)
    for _ in range(40):
        one, other = (
            [[str(draw.randrange(30)) for _ in range(draw.randint(1, 4))] for _ in range(draw.randint(2, 5))]
            for _ in range(2)
        )
        nodes = max(2 + len(table) + sum(map(len, table)) for table in (one, other))
        distance = APTED(tree(one), tree(other), Costs()).compute_edit_distance()
        assert teds(one, other) == pytest.approx(1 - distance / nodes)


def test_repeated_row_headers_are_matched_by_their_values():
    target = read_table(markdown("a b", "N 1", "N 50", "S 7", "S 900"))
    assert rms_f1(read_table(markdown("a b", "N 50", "N 1", "S 900", "S 7")), target, 0.1) == 1
    assert rms_f1([target[0], *target[2:]], target, 0.1) == pytest.approx(6 / 7)


def test_one_column_is_compared_too():
    target = read_table(markdown("name", "ann", "bob"))
    found = [read_table(text) for text in ("|\n|", markdown("name", "bob"), markdown("name", "bob", "ann"))]
    assert [rms_f1(one, target, 0.1) for one in found] == pytest.approx([0, 2 / 3, 1])
