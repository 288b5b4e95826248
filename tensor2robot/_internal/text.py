"""Tables and lists for messages and terminals."""

from collections.abc import Iterable, Sequence


class Verbatim(str):
    """Text that is shown without quotes, such as gin's `@scope/name()` or `%macro`."""

    __repr__ = str.__str__


def format_table(rows: Sequence[Sequence[str]], indent: str = "", markdown: bool = False) -> str:
    """Lines up the columns. As Markdown, the first row is the header.

    >>> print(format_table([["metric", "mean"], ["loss", "0.25"]]))
    metric  mean
    loss    0.25
    """
    if markdown:
        rows = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = [list(map(str.ljust, row, widths)) for row in rows]
    if markdown:
        cells.insert(1, ["-" * width for width in widths])
        return "\n".join(f"{indent}| {' | '.join(row)} |" for row in cells)
    return "\n".join(indent + "  ".join(row).rstrip() for row in cells)


def shorten_list(items: Iterable[object], limit: int = 5, separator: str = ", ") -> str:
    """Joins the first few items, and counts the rest.

    >>> shorten_list("abcde", 2)
    'a, b and 3 more'
    """
    texts = [str(item) for item in items]
    listed = separator.join(texts[:limit])
    if len(texts) > limit:
        listed += f"{separator.removeprefix(',')}and {len(texts) - limit:,} more"
    return listed
