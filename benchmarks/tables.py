"""Printing results as Markdown tables."""


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row("Job", *cells)
    print_row(*["---"] * (len(cells) + 1))
