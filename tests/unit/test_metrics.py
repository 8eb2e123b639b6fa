import pytest

from workers.errors import InputError
from workers.metrics import apply_metric, load_metric


def score(name, answer, reference=""):
    (value,) = apply_metric(
        name, load_metric(name, None), ["?"], [answer], {"references": [reference], "x": [1]}
    )
    return value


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
        load_metric("correct", f"{tmp_path}/scores.py:correct")


def test_a_function_keeps_its_files_imports_and_helpers(tmp_path):
    (tmp_path / "scores.py").write_text(
        "import math\nfrom dataclasses import dataclass\n@dataclass\nclass Scale:\n    by: 'int' = 2\n"
        "def correct(prompts, completions, size):\n    return [math.sqrt(n) * Scale().by for n in size]\n"
    )
    function = load_metric("correct", f"{tmp_path}/scores.py:correct")
    assert apply_metric("correct", function, ["?"], ["!"], {"size": [9], "other": [0]}) == [6]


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
def test_a_function_gets_the_answers_whatever_its_signature(function):
    assert apply_metric("mine", function, ["1"], ["2"], {"references": ["3"], "answers": ["4"]}) == [2]


def test_a_function_is_never_given_the_answers_as_its_references():
    with pytest.raises(InputError, match="references, prompts, completions by name"):
        apply_metric("mine", lambda answers, references: [1], ["1"], ["2"], {"references": ["3"]})
