"""Reads the last number of a text whole, so that no part of one passes for another number."""

import re
import unicodedata
from decimal import Context, Decimal, DecimalException, Underflow, localcontext

# Thousands are set apart as in 1,200,000, in India's 12,00,000, or in 1 200 000.
_GROUPED = r"(?:\d{1,3}|\d\d?(?:,\d\d)+(?=,\d{3}(?!,?\d)))(?:,\d{3})+(?!\d)|\d{1,3}(?: \d{3})+(?![\d/])"
_DECIMAL = rf"(?:(?:{_GROUPED}|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_EXPONENT = rf"(?:[({{][-+]?{_DECIMAL}(?:/\d+)?[)}}]|[-+]?{_DECIMAL})"
_POWER = rf"{_DECIMAL}(?:[eE][-+]?\d+)?(?:(?:\^|\*\*(?=-?\d)){_EXPONENT})?"
_TERM = rf"{_POWER}(?: ?[x×*·] ?10\^{_EXPONENT})?"
_NUMBER = re.compile(
    # The power of a unit or a variable, as in "5 m^2", is passed over.
    rf"[^\W\d]\^{_EXPONENT}"
    # A date, a time, a ratio, a version, a root, a multiple of π or a decimal comma is compared as text.
    r"|(?P<text>\d+-\d\d?-\d+|\d+(?:/\d+){2,}|\d+(?:\.\d+){2,}(?:,\d+)?|\d+(?:\.\d+)?(?::\d+(?:\.\d+)?)+"
    rf"|-?(?:{_DECIMAL} ?)?(?:√{_EXPONENT}|(?<![^\W\d])π(?!\w))(?:/\d+)?"
    rf"|(?:(?<![\w)])-)?(?<!\d,)(?!{_GROUPED})\d+(?:\.\d{{3}})?,\d+(?!,?\d))"
    # A minus sign counts unless it follows a word or a bracket, as in "10-3".
    r"|(?:(?<![\w)])(?P<minus>-)[$€£]?)?(?:(?P<whole>\d+) (?=\d+/\d))?"
    rf"(?P<above>{_TERM})(?:(?:/| / )(?P<below>-?{_TERM}))?"
)
_SPELLINGS = [
    (r"\N{MINUS SIGN}", "-"),
    (r"[\u00a0\u2009\u202f]|(?<=\d)\\,(?=\d)", " "),
    (r"\{,\}", ","),
    (r"\\times|\\cdot", "×"),
    (r"\\pi\b", "π"),
    (r"\\sqrt|sqrt(?=\()", "√"),
    (r"(?<=\d)(?=\\[dt]?frac|[¼-¾⅐-⅞])", " "),
    (r"\\[dt]?frac(?:\{((?:[^{}]|\{[^{}]*\})*)\}|(\d))(?:\{([^{}]*)\}|(\d))", r"\1\2/\3\4"),
    (r"(?<=\d)(?=[⁻⁰¹²³⁴-⁹])", "^"),
]
_SMALL_DIGITS = re.compile(r"[¼-¾⅐-⅞]|(?<=\^)[⁻⁰¹²³⁴-⁹]+")


def last_number(text: str) -> Decimal | str | None:
    """Returns its value, or its text if it has no one value."""
    for spelling, plain in _SPELLINGS:
        text = re.sub(spelling, plain, text)
    text = _SMALL_DIGITS.sub(lambda small: unicodedata.normalize("NFKC", small[0]), text)
    text = text.replace("\N{FRACTION SLASH}", "/").replace("\N{MINUS SIGN}", "-")
    numbers = [number for number in _NUMBER.finditer(text) if number["text"] or number["above"]]
    if not numbers:
        return None
    last = numbers[-1]
    if last["text"]:
        return re.sub(r"[ (){}]", "", last["text"])
    try:
        # A precision and a largest exponent bound the cost of whatever a model writes.
        with localcontext(Context(prec=100)) as context:
            context.traps[Underflow] = True
            value = _term(last["above"])
            if last["below"]:
                below = _term(last["below"])
                value = (value + Decimal(last["whole"] or 0) * below) / below
    except DecimalException:  # such as 1/0
        return last[0]
    return value.copy_negate() if last["minus"] else value


def _term(text: str) -> Decimal:
    """Reads a number such as 1,000, 2e5, 2^5 or 2 × 10^5."""
    factors = re.split("[x×*·]", re.sub(r"[ ,(){}]", "", text).replace("**", "^"))
    return _power(factors[0]) * _power(factors[1]) if len(factors) > 1 else _power(factors[0])


def _power(text: str) -> Decimal:
    base, _, exponent = text.partition("^")
    above, _, below = exponent.partition("/")
    return Decimal(base) ** (Decimal(above) / Decimal(below or 1)) if exponent else Decimal(base)
