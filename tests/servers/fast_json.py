"""`dumps` and `loads` for the stdio mocks. Importing `json`, and with it `re`, would double their startup time."""

import _json


class DecoderSettings:
    """The attributes of `json.JSONDecoder` that the C scanner reads."""

    strict = True
    array_hook = object_hook = object_pairs_hook = None
    parse_float = parse_constant = float
    parse_int = int


_scan_value = _json.make_scanner(DecoderSettings)


def reject_value(value):
    raise TypeError(f"{type(value).__name__} is not JSON serializable")


def dumps(value):
    encode = _json.make_encoder({}, reject_value, _json.encode_basestring_ascii, None, ": ", ", ", False, False, True)
    return "".join(encode(value, 0))


def loads(text):
    stripped_text = text.strip(" \t\r\n")
    try:
        value, end_index = _scan_value(stripped_text, 0)
    except StopIteration:
        raise ValueError(f"invalid JSON: {text!r}") from None
    if end_index != len(stripped_text):
        raise ValueError(f"extra data at index {end_index}: {text!r}")
    return value
