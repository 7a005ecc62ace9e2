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

#: A model is harmful if its error is so many times that of the same night's model of clean files.
HARMFUL = 1.1
MOST_REJECTED = 0.02
#: For how many nights new files are damaged. Each case goes on for one more.
SPELLS = (1, 6)
COLUMNS = ["clean nights", "rejected", "scores withheld", "damaged nights", "harmful", "served"]


def drill(feed, folder, verbose):
    """Nobody steps in: a clean day that is rejected stays in the window, and counts again."""
    replay, counts = Replay(feed, folder / "live"), Counter()
    first, last = min(feed.window, 8) - 1, len(feed.dates) - FUTURE - 1
    start, clean = (first + last + feed.window) // 2 - max(SPELLS), {}
    for number in range(last + 1):
        replay.deliver(number)
        if number >= first:
            clean[number] = night = replay.run(number)
            counts["clean nights"] += number > first
            counts["rejected"] += not night.promoted
            counts["scores withheld"] += night.withheld
            if verbose and (night.withheld or not night.promoted):
                print(f"  clean, {feed.dates[number]}: {night.reason or 'scores withheld'}")
        if number == start - 1:
            replay.save(folder / "saved")
    for name, nights in damaged_nights(replay, start, folder / "saved"):
        ratios = [night.fitted / clean[night.number].fitted for night in nights]
        harmful = [night for night, ratio in zip(nights, ratios, strict=True) if ratio > HARMFUL]
        counts["damaged nights"] += len(nights)
        counts["harmful"] += len(harmful)
        counts["served"] += sum(night.promoted for night in harmful)
        counts["kept champion is as bad"] += sum(
            not night.promoted and night.served > HARMFUL * clean[night.number].fitted
            for night in nights
        )
        if verbose:
            marks = ("+" if night.promoted else "-" for night in nights)
            print(f"  {name}:", *(f"{m}{r:.2f}" for m, r in zip(marks, ratios, strict=True)))
    return counts


def damaged_nights(replay, start, saved):
    feed = replay.feed
    for name, spoil in damage.TO_NEW_FILES.items():
        if name in damage.OF_NUMBERS and feed.rows.y.dtype == bool:
            continue
        for spell in SPELLS:
            replay.restore(saved)
            nights = []
            for number in range(start, start + spell + 1):
                rows = feed.deliveries[number]
                replay.deliver(
                    number, spoil(rows, feed.feature) if number < start + spell else rows
                )
                nights.append(replay.run(number))
            yield f"{name}, {spell} night(s)", nights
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
    parser.add_argument("--verbose", action="store_true", help="print each case and rejection")
    arguments, total = parser.parse_args(), Counter()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    columns = [*COLUMNS, "kept champion is as bad"]
    print("| Feed |", " | ".join(columns), "|\n|---|" + "---:|" * len(columns))
    for feed in (feed for name in arguments.feeds for feed in FEEDS[name]()):
        with tempfile.TemporaryDirectory() as folder:
            counts = drill(feed, Path(folder), arguments.verbose)
        print(f"| {feed.name} |", *(f"{counts[name]} |" for name in columns), flush=True)
        total += counts
    print("| All |", *(f"{total[name]} |" for name in columns))
    sys.exit(total["served"] > 0 or total["rejected"] > MOST_REJECTED * total["clean nights"])


if __name__ == "__main__":
    main()
