"""Markdown tables, to paste into the docs."""


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))
