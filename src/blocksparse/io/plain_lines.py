"""A fast check that lines hold only plain numbers, which SciPy's Matrix Market parser cannot misread."""

import functools

import numpy as np

from ..backend import DeviceArray, get_device, kernel, unsigned

DIGITS, BLANKS = b"0123456789", b" \t"
# The transitions within a token, from its state "start". The token may end in the states in `FINAL_STATES`.
INDEX = {"start": {DIGITS: "integer"}, "integer": {DIGITS: "integer"}}
REAL = {
    "start": {DIGITS: "integer", b"-": "sign", b".": "point"},
    "sign": {DIGITS: "integer", b".": "point"},
    "point": {DIGITS: "fraction"},
    "integer": {DIGITS: "integer", b".": "fraction", b"eE": "letter"},
    "fraction": {DIGITS: "fraction", b"eE": "letter"},
    "letter": {DIGITS: "exponent", b"+-": "exponent sign"},
    "exponent sign": {DIGITS: "exponent"},
    "exponent": {DIGITS: "exponent"},
}
FINAL_STATES = "integer", "fraction", "exponent"
INVALID, LINE_START, LINE_END = 0, 256, 512  # a state is the offset of its row in the table
BYTES_PER_TEAM = 1 << 20


def has_only_plain_lines(content: bytes, start: int, value_count: int) -> bool:
    """Return whether each line from `start` on is empty or has two indices and `value_count` reals.

    `content` must end with a newline.
    """
    stream_count = 4 * (1 + len(content) // BYTES_PER_TEAM)
    offsets = (start - 1 + (len(content) - start) * i // stream_count for i in range(stream_count + 1))
    newlines = np.array([content.index(b"\n", offset) for offset in offsets])
    is_valid = np.empty(stream_count // 4, bool)
    arguments = np.frombuffer(content, np.uint8), newlines, _make_transitions(value_count), is_valid
    _run_automaton(get_device("cpu"), len(is_valid), *arguments)
    return bool(is_valid.all())


@functools.cache
def _make_transitions(value_count: int) -> np.ndarray:
    tokens = [INDEX, INDEX, *[REAL] * value_count]
    names = [(index, name) for index, token in enumerate(tokens) for name in token]
    states = {name: 256 * row for row, name in enumerate(names[1:], 3)} | {names[0]: LINE_START}
    table = np.full(256 * (len(states) + 2), INVALID, np.int32)

    def add_transitions(state: int, characters: bytes, next_state: int) -> None:
        table[[state + character for character in characters]] = next_state

    add_transitions(LINE_END, BLANKS + b"\r", LINE_END)
    for state in LINE_START, LINE_END:
        add_transitions(state, b"\n", LINE_START)
    for (index, name), state in states.items():
        for characters, next_name in tokens[index][name].items():
            add_transitions(state, characters, states[index, next_name])
        if name == "start":
            add_transitions(state, BLANKS, state)
        elif name in FINAL_STATES and index + 1 < len(tokens):
            add_transitions(state, BLANKS, states[index + 1, "start"])
        elif name in FINAL_STATES:
            table[state : state + 256] += table[LINE_END : LINE_END + 256]
    return table


@kernel(lanes=1)
def _run_automaton(
    team: int, lane: int, text: DeviceArray, newlines: DeviceArray, table: DeviceArray, is_valid: DeviceArray
) -> None:
    """Check four ranges of lines at once, to hide the table's latency. A short one repeats its newline."""
    first, second, third = newlines[4 * team], newlines[4 * team + 1], newlines[4 * team + 2]
    fourth, last = newlines[4 * team + 3], newlines[4 * team + 4]
    state0, state1, state2, state3 = LINE_START, LINE_START, LINE_START, LINE_START
    for i in range(1, max(max(second - first, third - second), max(fourth - third, last - fourth)) + 1):
        state0 = table[unsigned(state0 + text[unsigned(min(first + i, second))])]
        state1 = table[unsigned(state1 + text[unsigned(min(second + i, third))])]
        state2 = table[unsigned(state2 + text[unsigned(min(third + i, fourth))])]
        state3 = table[unsigned(state3 + text[unsigned(min(fourth + i, last))])]
    is_valid[team] = min(min(state0, state1), min(state2, state3)) != INVALID
