"""Finding a maths answer in text, and separating its value from its formatting and its units."""

import re
from typing import NamedTuple

# Each line spells one unit. Two answers differ if both name units from here, and not the same ones.
UNIT_SPELLINGS = (
    *("mm millimeter millimetre", "cm centimeter centimetre", "dm decimeter decimetre"),
    *("m meter metre", "km kilometer kilometre", "in inch inche", "ft foot feet", "yd yard"),
    *("mi mile", "acre", "ha hectare", "ml milliliter millilitre", "l liter litre", "gal gallon"),
    *("cup", "pint", "quart", "mg milligram", "g gm gram", "kg kilogram", "ton tonne", "oz ounce"),
    *("lb pound", "ms millisecond", "s sec second", "min minute", "h hr hour", "day", "week"),
    *("month", "yr year", "dollar usd", "cent", "euro", "rupee", "deg degree", "rad radian"),
    *("celsius c", "fahrenheit f", "kelvin k", "j joule", "kj", "w watt", "kw", "n newton"),
    *("v volt", "hz hertz", "khz", "pa pascal", "kpa", "mol mole", "am", "pm", "bc bce", "ad ce"),
    *("north", "south", "east", "west", "increase", "decrease", "profit gain", "loss"),
    *("sq square squared", "cu cubic cubed"),
)
UNITS = {spelling: line.split()[0] for line in UNIT_SPELLINGS for spelling in line.split()}
ABBREVIATIONS = {"mph": "mi h", "kph": "km h", "kmph": "km h", "cc": "cu cm", "2": "sq", "3": "cu"}
POWERS_OF_TEN = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}

# Words that make another value, or no single value, of the number beside them.
QUALIFIER = re.compile(
    r"(?i)\b(or|not|never|than|at least|at most|plus|minus|negative|factorial|twice|dozens?|pi"
    r"|half|halves|(third|fourth|fif|six|seven|eigh|nin|ten|hundred|thousand|million)(th)?s"
    rf"|percent|sqrt|root|sin|cos|tan|log|ln|exp|mod|inf|infinity|{'|'.join(POWERS_OF_TEN)})\b"
    r"|n't\b|^\W*(squared|cubed|and)\b"
)
TEXT = r"\\(?:text(?:rm|bf|it|normal)?|mbox|math(?:rm|it))\s*"
BALANCED = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*"  # text with braces up to two deep
SQUARE_OR_CUBE = r"(?:\^\s*(?:[23]|\{[23]\}))?"
UNIT_PHRASE = re.compile(
    rf"(?:(?<=[\d}})!])|(?<=\\pi)|(?<=[a-zA-Z])(?=\s*\\(?:text|mbox)))"
    rf"((?:[\s/]*(?:{TEXT}\{{[^{{}}]*\}}|[a-zA-Z]+\b\.?){SQUARE_OR_CUBE})+)\s*(?=$|[,)])"
)

# Changes to how an answer is typeset, which leave its meaning alone. They are applied in order.
FORMATTING = (
    (r"\\\\(?=[a-zA-Z]{2,}|[%$])(?!.*\\end)", r"\\"),
    (r"(?<!\\)\\[()\[\]!]|\\?\$|\\(?:left|right)(?![a-z])\.?|\\displaystyle|[\"“”]", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~|\s", " "),
    (r"^[\s*]+|^\\approx|[\s*\\]+$", ""),
    (r"^([^.,]+?)\\l?dots$", r"\1"),
    (r"(?<!\.)\.$", ""),
    (r"^an? (?=[a-zA-Z]{3}|\d)", ""),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\{,\}", ","),
    ("−", "-"),
    ("²", "^2"),
    ("³", "^3"),
    (r"°|\^\s*\{\s*\\circ\s*\}", r"^\\circ"),
    (rf"{TEXT}\{{[\s.]*\}}", ""),
    (rf"^(?:{TEXT}|\\mathbf)\{{(?=.*\d)({BALANCED})\}}$", r"\1"),
    (r"^\\overline\{([\dA-Z]+)\}$", r"\1"),
    (rf"{TEXT}\{{\s*(and|or)\s*\}}", r" \1 "),
    (rf"(?<=\d)\^?\{{?{TEXT}\{{(?:st|nd|rd|th)\}}\}}?$|(?<=\d)(?:st|nd|rd|th|\^\{{th\}})$", ""),
    (r"\\frac\s*(\w|\{[^{}]*\})\s*(\w)", r"\\frac{\1}{\2}"),
    (r"\\frac\s*(\w)\s*\{", r"\\frac{\1}{"),
    (r"\\frac\{(\{[^{}]*\})\}", r"\\frac\1"),
    (r"\\sqrt\s*(\w)", r"\\sqrt{\1}"),
    (r"(?<![\d.])\.(?=\d)", "0."),
    (r"(?<![\d_^.])\d{1,3}(?: +\d{3})+(?![\d/])", lambda found: found[0].replace(" ", "")),
    (rf"\\?%|\bper ?cent\b|{TEXT}\{{\s*(?:per ?cent|\\?%)\s*\}}", r"\\%"),
    (
        rf"(?<=\d)\s*({TEXT}\{{)?\s*({'|'.join(POWERS_OF_TEN)})\b",
        lambda found: rf"\cdot 10^{{{POWERS_OF_TEN[found[2]]}}}{found[1] or ''}",
    ),
)


class Quantity(NamedTuple):
    value: str  # LaTeX
    units: frozenset[str]  # only those in UNITS


def last_boxed(text: str) -> str | None:
    """Return the content of the last `\\boxed{7}` or `$\\boxed 7$`, unless it is left unclosed."""
    without_braces = r"\\boxed(?![a-zA-Z])\s*(?=[-+(\[\\\w]|\.\d)(?![a-zA-Z]{2,}[\s.,]|\\[)\]])"
    if not (boxes := list(re.finditer(rf"\\(?:boxed|fbox)\s*\{{|{without_braces}", text))):
        return None
    rest = text[boxes[-1].end() :]
    if not boxes[-1][0].endswith("{"):
        return re.split(r"(?<!\\)\$|\\[)\]]|\n", rest)[0].strip()
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[: brace.start()]
    return None


def without_sentence(text: str) -> str:
    """Extract the formula from a sentence such as "The sum is $7$", or return the text as it is."""
    if boxed := last_boxed(text):
        return boxed
    before, *rest = re.split(r"(?<!\\)\$\$?|(?<!\\)\\[()\[\]]", text, maxsplit=2)
    if len(rest) != 2:
        return text
    formula, after = rest
    is_part_of_more = re.search(r"[-+/^\d]\s*$", before) or re.match(
        r"\s*(?:[-+/^\d%$\\=<>]|(?:,|and|to)\s*[-\d$\\])", after
    )
    if is_part_of_more or QUALIFIER.search(before) or QUALIFIER.search(after):
        return text
    unit = re.fullmatch(r"\s*([a-zA-Z][a-zA-Z ]*)\.?", after)
    with_unit = rf"{formula}\text{{ {unit[1]}}}" if unit else formula
    return with_unit if quantity(with_unit).units else formula


def right_side(text: str) -> str:
    """Return what follows the equals sign in text such as "the total = 7".

    The text is returned whole if it is not one plain equation: for example, if it has a second
    equals sign, or an inequality or a word such as "not" on the left.
    """
    left, equals, right = text.partition("=")
    says_more = "=" in right or re.search(r"[<>!]|\\[lgn]eq?\b", left) or QUALIFIER.search(left)
    return right if equals and not says_more and not re.search(r"\d\s*(,|and)", left) else text


def without_formatting(text: str) -> str:
    """Drop what only typesets an answer, such as `\\left`, dollar signs and a final full stop."""
    for pattern, replacement in FORMATTING:
        text = re.sub(pattern, replacement, text.strip())
    return text.strip()


def quantity(text: str) -> Quantity:
    """Split an answer such as `5\\text{ cm}^2` or `7 dollars` into its value and its units."""
    units = {"dollar"} if "\\$" in text else set()
    text = without_formatting(text)
    if "^\\circ" in text and not re.search("sin|cos|tan|cot|sec|csc", text):
        text = re.sub(r"\^\\circ\s*([CF]\b)?", lambda m: rf"\text{{{m[1]}}}" if m[1] else "", text)
        units.add("deg")

    def remove(found: re.Match[str]) -> str:
        if (named := _units(found[1], before=text[: found.start()])) is None:
            return found[0]
        units.update(named)
        return ""

    text = UNIT_PHRASE.sub(remove, text)
    if units & {"celsius", "fahrenheit"}:
        units.discard("deg")
    return Quantity(text.strip(), frozenset(units))


def _unit(word: str) -> list[str]:
    spellings = ABBREVIATIONS.get(word, word).split()
    return [UNITS[s] for w in spellings if (s := w if w in UNITS else w.removesuffix("s")) in UNITS]


def _units(phrase: str, before: str) -> set[str] | None:
    """Return the units in the `phrase` after a number, or None if it is part of the value.

    `before` is the text that precedes the phrase. A word such as "apples" is not part of the value
    but is no known unit either, so it gives an empty set.
    """
    plain = re.sub(rf"{TEXT}|[{{}}]", " ", phrase).replace(".", "").lower()
    remarks_aside = re.sub(r"\(.*\)|\^\s*[23]", "", plain)
    words = re.findall(r"[^\W\d]+|(?<=\^)\s*[23]", plain)
    if QUALIFIER.search(plain) or re.search(r"[\d\\+=<>]", remarks_aside):
        return None
    if re.match(rf"\s*{TEXT}", phrase):
        is_unit = words not in (["e"], ["i"])
    elif len(first := words[0]) == 1:  # "5 m" is a length, and "5m" a product
        is_number = not re.search(r"(?<=.)[-+]|(?<![\\a-z])[a-z]", before)
        is_unit = is_number and bool(re.fullmatch(r" +[mgshlL](/[sh])?(\^[23])?", phrase))
    else:  # a word has a vowel inside it, unlike a product such as "abc"
        is_word = len(first) > 2 and re.search("(?<=.)[aeiou]|...s$", first)
        is_unit = bool(is_word or (_unit(first) and first not in ("ad", "bc", "ce")))
    return {unit for word in words for unit in _unit(word.strip())} if is_unit else None
