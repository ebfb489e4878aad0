"""The fixed-width strings of a LAS file, which programs fill in their local code page."""


def decode_string(data: bytes) -> str:
    """Decode `data` up to its first NUL as UTF-8, or as Windows-1252 if it is not valid UTF-8."""
    content = data.partition(b"\0")[0]
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def transcode_to_utf8(data: bytes) -> bytes:
    """Return `data` if it is UTF-8, and otherwise its text as UTF-8 in at most as many bytes.

    laspy rejects a whole file over one other byte in a user id or an extra-bytes descriptor.
    """
    encoded = decode_string(data).encode()
    if data.startswith(encoded):
        return data
    return encoded[: len(data)].decode(errors="ignore").encode()
