"""python -m benchmarks.drill [flights] [grocery] [discrete]"""

import argparse
import logging
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from benchmarks.drill import damage
from benchmarks.drill.feeds import FEEDS
from benchmarks.drill.replay import FUTURE, Replay

#: A model is harmful if its error is so many times that of both the same night's model of clean
#: files and the last champion before the damage, which is all that a rejection can keep.
HARMFUL = 1.1
MOST_REJECTED = 0.02
#: For how many nights new files are damaged. One clean night follows.
SPELL = 5
COLUMNS = ["clean nights", "rejected", "scores withheld"]
COLUMNS += ["damaged nights", "harmful", "harmful and served", "served, 10% behind clean files"]


def drill(feed, folder, verbose, damaged):
    """Nobody steps in: a clean day that is rejected stays in the window, and counts again."""
    replay, counts = Replay(feed, folder / "live"), Counter()
    last = len(feed.dates) - FUTURE - 1
    start, clean = feed.window + 8, {}
    for number in range(last + 1):
        replay.deliver(number)
        clean[number] = night = replay.run(number)
        counts["clean nights"] += number > 0
        counts["rejected"] += not night.promoted
        counts["scores withheld"] += bool(night.withheld)
        if verbose and (night.withheld or not night.promoted):
            print(f"  clean, {feed.dates[number]}: {night.reason or night.withheld}")
        if number == start - 1:
            replay.save(folder / "saved")
    if not damaged:
        return counts
    champion = next(clean[n].model for n in reversed(range(start)) if clean[n].promoted)
    kept = {n: replay.loss(champion, n) for n in range(start, start + SPELL + 1)}
    for name, nights in damaged_nights(replay, start, folder / "saved"):
        ratios = [
            night.loss / max(clean[night.number].loss, kept[night.number]) for night in nights
        ]
        for night, ratio in zip(nights, ratios, strict=True):
            counts["damaged nights"] += 1
            counts["harmful"] += ratio > HARMFUL
            counts["harmful and served"] += night.promoted and ratio > HARMFUL
            behind = night.loss > HARMFUL * clean[night.number].loss
            counts["served, 10% behind clean files"] += night.promoted and behind
        if verbose:
            marks = ("+" if night.promoted else "-" for night in nights)
            print(f"  {name}:", *(f"{m}{r:.2f}" for m, r in zip(marks, ratios, strict=True)))
    return counts


def damaged_nights(replay, start, saved):
    feed = replay.feed
    for name, spoil in damage.TO_NEW_FILES.items():
        if name in damage.OF_NUMBERS and feed.rows.y.dtype == bool:
            continue
        replay.restore(saved)
        nights = []
        for number in range(start, start + SPELL + 1):
            rows = feed.deliveries[number]
            replay.deliver(number, spoil(rows, feed.feature) if number < start + SPELL else rows)
            nights.append(replay.run(number))
        yield name, nights
    for name, (spoil, share) in damage.TO_OLD_FILES.items():
        replay.restore(saved)
        for number in range(start - round(share * feed.window), start):
            replay.deliver(number, spoil(feed.deliveries[number], feed.feature))
        nights = []
        for number in (start, start + 1):
            replay.deliver(number)
            nights.append(replay.run(number))
        yield name, nights


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("feeds", nargs="*", default=list(FEEDS))
    parser.add_argument("--clean", action="store_true", help="leave out the damage")
    parser.add_argument("--verbose", action="store_true", help="print each case and rejection")
    arguments, total = parser.parse_args(), Counter()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| Feed |", " | ".join(COLUMNS), "|\n|---|" + "---:|" * len(COLUMNS))
    for feed in (feed for name in arguments.feeds for feed in FEEDS[name]()):
        with tempfile.TemporaryDirectory() as folder:
            counts = drill(feed, Path(folder), arguments.verbose, not arguments.clean)
        print(f"| {feed.name} |", *(f"{counts[name]} |" for name in COLUMNS), flush=True)
        total += counts
    print("| All |", *(f"{total[name]} |" for name in COLUMNS))
    sys.exit(
        total["harmful and served"] > 0 or total["rejected"] > MOST_REJECTED * total["clean nights"]
    )


if __name__ == "__main__":
    main()
