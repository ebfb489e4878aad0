"""The character encoding of text files that users supply."""

import math

from charset_normalizer import from_bytes

# What Excel and Notepad write, in order of precedence.
TABLE_ENCODINGS = ("utf_8", "utf_16", "cp1252")


def detect_encoding(data: bytes, encodings: tuple[str, ...] = TABLE_ENCODINGS) -> str | None:
    """Return the first of `encodings` that decodes `data`, as a codec that drops a BOM, or None.

    A table has too few words for the library's language statistics, which would read a UTF-8
    "m²" as Windows-1252, so their threshold and ranking are not used.
    """
    matches = from_bytes(data, cp_isolation=list(encodings), threshold=math.inf)
    encoding = min((match.encoding for match in matches), key=encodings.index, default=None)
    return "utf_8_sig" if encoding == "utf_8" else encoding
