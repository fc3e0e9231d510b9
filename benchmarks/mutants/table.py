"""The stored table of mutants, and its summary: `python benchmarks/mutants/table.py [CSV]`."""

import csv
import sys
from pathlib import Path

# A place is line:columns.variant. `opcheck` has the first finding's check and kind, and is empty where it did not run.
COLUMNS = ("kernel", "operator", "place", "changes_behaviour", "assert_close", "opcheck", "seconds")
TRIVIAL = ("raises", "crash")  # on the example, where nothing else is tried
PASSES, NO_VERDICT = "passes", "no verdict"


def read(path):
    rows = csv.DictReader(path.read_text().splitlines()) if path.exists() else []
    return {(row["kernel"], row["operator"], row["place"]): row for row in rows}


def write(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows.values())


def changes(row):
    return row["changes_behaviour"] not in ("", "no")


def is_caught(row):
    return row["opcheck"] not in ("", PASSES, NO_VERDICT)


def survived(row):
    return changes(row) and not is_caught(row)


def _line(name, rows):
    caught = [sum(row["assert_close"] in parts for row in rows) for parts in (["outputs"], ["outputs", "gradients"])]
    caught.append(sum(not survived(row) for row in rows))
    return f"{name:22}{len(rows):8}" + "".join(f"{count:9} ({count / max(len(rows), 1):6.1%})" for count in caught)


def _listed(title, rows):
    return [f"{title}: {len(rows)}", *("  " + " ".join(row[column] for column in COLUMNS[:-1]) for row in rows)]


def summary(rows):
    changing, same = [*filter(changes, rows)], [row for row in rows if row["changes_behaviour"] == "no"]
    trivial = len(rows) - len(changing) - len(same)
    lines = [f"{len(rows)} mutants: {trivial} do not run on the example, and {len(same)} behave like the original"]
    lines.append(f"{'the others':22}{'mutants':>8}{'assert_close':>18}{'with gradients':>18}{'opcheck':>18}")
    for column in ("kernel", "operator", "changes_behaviour"):
        names = dict.fromkeys(row[column] for row in changing)
        lines += [*(_line(name, [row for row in changing if row[column] == name]) for name in names), ""]
    lines.append(_line("all", changing))
    lines += _listed("Survivors", [*filter(survived, rows)])
    tried = [row for row in same if row["opcheck"]]
    lines += _listed(f"Caught, of {len(tried)} tried that behave like the original", [*filter(is_caught, tried)])
    return "\n".join(lines)


if __name__ == "__main__":
    print(summary([*read(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("results.csv")).values()]))
