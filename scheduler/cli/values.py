"""Reading the values of options. A ValueError's message is what the user sees."""


def duration(text: str) -> float:
    from scheduler.model.quantities import parse_duration

    return parse_duration(text)


def lasting(text: str) -> float:
    if (seconds := duration(text)) < 0.01:
        raise ValueError("must be at least 10ms")
    return seconds


def brief(text: str) -> float:
    if (seconds := duration(text)) > 3600:
        raise ValueError("must be at most 1h")
    return seconds


def interval(text: str) -> float:
    return min(lasting(text), brief(text))


def natural(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise ValueError(f"{text!r} is not a whole number below a billion")
    return int(text)


def batch_size(text: str) -> int:
    if not 1 <= natural(text) <= 50_000:
        raise ValueError("must be between 1 and 50000")
    return int(text)


def address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
        raise ValueError(f"{text!r} is not an address; write it like 127.0.0.1:8470")
    return host.strip("[]") or "127.0.0.1", int(port)


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError("expected NAME=VALUE")
    return name, value
