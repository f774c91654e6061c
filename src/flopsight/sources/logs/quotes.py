"""Telling what a job says of itself from what it only quotes.

A log may hold prompts, completions, examples of its data and lines of source code. Those can name
any setting, such as `LoraConfig(r=16)`, and say nothing of how the job trains.
"""

import re
from math import inf
from typing import NamedTuple

# What a launcher puts before every line: torchrun, Ray, `srun --label`, or a container's clock.
_LAUNCHER_PREFIX = re.compile(
    r"(?:(?:\[\w+\]:|\([\w.]+ pid=[^)]{1,60}\)| {0,4}\d+:(?= )|[\d-]{10}T[\d:.]+Z) ?)*"
)
# A logger's line, a progress bar or the Trainer's output, with which any sample has ended.
_OWN_LINE = re.compile(
    r".{0,80}?\b(?:INFO|DEBUG|WARNING|ERROR)\b|[IWE]\d{4} \d|\[NeMo [IWE] |Config param "
    r"|\*{5} Running |\{'loss': |.{0,80}?\d%\|"
)

# Python prints source code under a traceback's frame, and under a warning.
_FRAME = re.compile(r' *File "[^"]+", line \d')
_WARNING = re.compile(r"Warning: (?<=\wWarning: )")
_ASSIGNED_CALL = re.compile(r" *[\w.]+ = [\w.]+\(")
# These may speak of any job: an exception's message, words that are addressed to someone, and a
# sentence round a config or round peft's line.
_PROSE = re.compile(
    r"Error: |(?:^| )(?:I|[Yy]our?|[Mm]y|[Hh]ow|[Ww]hy|[Pp]lease) [a-z]|\?$"
    r"|Config\([^()]{0,999}\)(?:`|,? [a-z]+ |\.$)|trainable%: [\d.]+\W{0,2} [a-z]+ "
    r"| [a-z]{2,20}(?<! of):? [`']?trainable params: \S+ \|\|"
)

# A sample with no label shows in its sentences: one that leads in to the next line, as in "My run
# prints this:", and a question, which may be about the line on either side of it.
_LEAD_IN = re.compile(
    r"(?:\b(?:I|you|we|my|your|it|this|like|example|prints?|printed|shows?|says?|gives?)"
    r"|^ *(?:here|see|use|try|add|call))\b[^:]{0,200}: *$",
    re.IGNORECASE,
)
# A program's own question is whether to go on.
_QUESTION = re.compile(r"[a-z] (?!continue|proceed|resume|overwrite)\w+\? *$")

_SAMPLE_NAMES = "prompt|completion|response|sample|example|instruction|question|answer"
# These may as well name a setting.
_WEAKER_NAMES = (
    "input|output|label|target|text|content|chosen|rejected|generation|generated|prediction"
    "|decoded|document|query|solution|conversation|user|human|assistant"
)
_NAME = rf"(?:(?P<sure>{_SAMPLE_NAMES})|{_WEAKER_NAMES})s?"
_HAS_NAME = re.compile(f"{_SAMPLE_NAMES}|{_WEAKER_NAMES}")
# What a sample follows, in lower case: `sample 7 of the training set:`, `[prompt]`,
# `*** example ***`, and the head of TRL's table. A number or a path after a colon is no sample.
_SAMPLE_LABELS = (
    re.compile(
        rf"(?:^|[\]:>|#-] |\d )(?:[a-z]+[ _]){{0,3}}{_NAME}(?: [#\[(]?\d+[\])]?)?"
        r"(?: (?:of|from|at|for) [\w ]{1,40})?:"
        r"(?! *[\d.,]+(?:\s|$)| *(?:[\w-]*[/._][\w/.-]+|none|null|true|false) *$)"
    ),
    re.compile(rf"(?:\[|[*=-]{{3}} ?(?:[a-z]+ ){{0,2}}){_NAME}(?: \d+)?(?:\]| ?[*=-]{{3}})"),
    re.compile(r"^[ |]*(?P<sure>prompt)[ |]+completion\b"),
)
# A chat template's tokens.
_TURN_START = re.compile(
    r"(?P<sure><\|(?:im_start|start_header_id|user|assistant)\|>|\[INST\]|<start_of_turn>)"
)
# The end of a turn, and what LLaMA-Factory and verl print after a sample.
_SAMPLE_END = re.compile(
    r"^(?!.*(?:_token|EOS)| *\w+ ?[:=] ?<[^<>]+> *$)"
    r".*(?:<\|(?:im_end|eot_id|endoftext)\|>|</s>|<end_of_turn>) *$"
    r"|^(?:label_ids:|\[ground_truth\])"
)
_WHOLE_VALUE = re.compile(r""" *(?:\{.*\}|\[.*\]|'.*'|".*")\.? *""")
_FENCE = "```"

_STRING = r"""(?:"[^"\\]*(?:\\.[^"\\]*)*"|'[^'\\]*(?:\\.[^'\\]*)*')"""
# A string or a list of them, with its key if it has one.
_KEYED_STRINGS = re.compile(
    rf"""(?:^|(?<=[\s(\[{{,]))(?:["']?(?P<key>\w+)["']?(?:: ?|=))?"""
    rf"(?P<strings>\[{_STRING}(?:, {_STRING})*\]|{_STRING})(?=[,.)\]}}]|$)"
)
_SAMPLE_KEY = re.compile(rf"(?:\w+_)?{_NAME}", re.IGNORECASE)
# Under these keys stand a JSON logger's own line, and a config that was printed as a string.
_OWN_KEY = re.compile(r"message|msg|log|event|\w*(?:config|args)")
_FEWEST_SPACES_OF_PROSE = 3
_LONGEST_SEARCHED = 300


class UnquotedText(NamedTuple):
    """A text without its quotes. A sample's end is seldom marked, so there are two readings."""

    # What is surely the job's own.
    sure: str
    # That, and what may be a quote or not.
    possible: str


def without_quotes(text: str) -> UnquotedText:
    splitter = _QuoteSplitter()
    for line in text.split("\n"):
        splitter.add(line)
    return UnquotedText("\n".join(splitter.sure), "\n".join(splitter.possible))


class _QuoteSplitter:
    """Takes lines in order, and keeps each in `sure` and `possible`, in `possible`, or in none."""

    def __init__(self) -> None:
        self.sure: list[str] = []
        self.possible: list[str] = []
        # While a sample or a fenced block of code lasts, the index in `possible` of its start.
        self._sample_start: int | None = None
        self._fence_start: int | None = None
        # Lines that are indented further than a frame are code, and those under a call may be.
        self._frame_indent = self._call_indent = inf
        self._follows_warning = False
        # These two are about the last line that was not blank.
        self._follows_lead_in = False
        self._last_sure_index: int | None = None

    def add(self, line: str) -> None:
        prefix = _LAUNCHER_PREFIX.match(line)
        body = line[prefix.end() :] if prefix else line
        indent = len(body) - len(body.lstrip())
        is_source = indent > self._frame_indent or (self._follows_warning and indent > 0)
        self._follows_warning = False
        if is_source:
            return
        self._frame_indent = indent if _FRAME.match(body) else inf
        if indent <= self._call_indent:
            self._call_indent = indent if _ASSIGNED_CALL.match(body) else inf
        if _OWN_LINE.match(body):
            self._sample_start = self._fence_start = None
            self._follows_lead_in = False
            self._read(line, body)
            self._last_sure_index = None
        elif body.strip():
            self._read_among_sentences(line, body)
        else:
            self._read(line, body)

    def _read_among_sentences(self, line: str, body: str) -> None:
        """Read a line that no logger wrote, and doubt it if a sentence beside it points to it."""
        end = body[-_LONGEST_SEARCHED:]
        is_question = "?" in end and bool(_QUESTION.search(end))
        if is_question and self._last_sure_index is not None:
            self.sure[self._last_sure_index] = ""
        index = len(self.sure)
        self._read(line, body)
        if self._follows_lead_in:
            del self.sure[index:]
        self._last_sure_index = index if index < len(self.sure) else None
        is_lead_in = end.rstrip().endswith(":") and bool(_LEAD_IN.search(end))
        self._follows_lead_in = is_question or is_lead_in

    def _read(self, line: str, body: str) -> None:
        if body.count(_FENCE) % 2:
            self._toggle_fence()
        elif self._sample_start is not None and _SAMPLE_END.search(body):
            del self.possible[self._sample_start :]
            self._sample_start = self._fence_start = None
        elif warning := _WARNING.search(body):
            self._follows_warning = ".py:" in body
            self._keep(line.removesuffix(body[warning.start() :]))
        elif label := _sample_label(body):
            self._begin_sample(line, body[label.end() :], is_sure=bool(label["sure"]))
        else:
            self._keep(line)

    def _toggle_fence(self) -> None:
        if self._fence_start is None:
            self._fence_start = len(self.possible)
        else:
            del self.possible[self._fence_start :]
            self._fence_start = None

    def _begin_sample(self, line: str, sample: str, *, is_sure: bool) -> None:
        """`sample` is the end of the line, after its label."""
        self._keep(line.removesuffix(sample))
        if not is_sure:
            self.possible[-1] += _without_quoted_strings(sample).possible
        if not (_WHOLE_VALUE.fullmatch(sample) or _SAMPLE_END.search(sample)):
            self._sample_start = len(self.possible)

    def _keep(self, line: str) -> None:
        sure, possible = _without_quoted_strings(line)
        self.possible.append(possible)
        is_in_sample = self._fence_start is not None or self._sample_start is not None
        if not (is_in_sample or self._call_indent < inf or _PROSE.search(sure)):
            self.sure.append(sure)


def _sample_label(line: str) -> re.Match[str] | None:
    """The words in a line after which a sample begins."""
    # After a brace or a quote, a name is a key, and its string ends by itself.
    start = re.split(r"""[{"']""", line[:_LONGEST_SEARCHED], maxsplit=1)[0]
    if turn := _TURN_START.search(start):
        return turn
    start = start.lower()
    if not _HAS_NAME.search(start):
        return None
    return next(filter(None, (label.search(start) for label in _SAMPLE_LABELS)), None)


def _without_quoted_strings(line: str) -> UnquotedText:
    """A line with no samples in its strings, as when a row of a dataset is printed as a dict."""
    if "'" not in line and '"' not in line:
        return UnquotedText(line, line)
    return UnquotedText(
        sure=_KEYED_STRINGS.sub(lambda match: "" if _may_be_sample(match) else match[0], line),
        possible=_KEYED_STRINGS.sub(lambda match: "" if _is_sample(match) else match[0], line),
    )


def _is_sample(match: re.Match[str]) -> bool:
    return bool(_SAMPLE_KEY.fullmatch(match["key"] or ""))


def _may_be_sample(match: re.Match[str]) -> bool:
    if _OWN_KEY.fullmatch(match["key"] or ""):
        return False
    strings = match["strings"].replace("', '", "").replace('", "', "")
    is_prose = strings.count(" ") >= _FEWEST_SPACES_OF_PROSE or "\\n" in strings
    return is_prose or _is_sample(match)
