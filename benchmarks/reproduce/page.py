"""A study's output: Markdown tables and plots, and every measurement as CSV."""

import pandas as pd
from matplotlib.figure import Figure


def summary(results, value, rows, columns=None, digits=2):
    """Mean ± standard deviation over the draws, as text, in the order of first appearance."""

    def text(values):
        spread = f" ± {values.std():.{digits}f}" if len(values) > 1 else ""
        return f"{values.mean():.{digits}f}{spread}"

    if columns is None:
        return results.groupby(rows, sort=False)[value].agg(text)
    cells = results.groupby([rows, columns], sort=False)[value].agg(text).unstack()
    return cells.reindex(index=results[rows].unique(), columns=results[columns].unique())


class Page:
    def __init__(self, folder, name):
        self.folder, self.name, self.sections = folder, name, []

    def record(self, rows):
        """Keep the measurements, one dict each, and return them as a frame."""
        results = pd.DataFrame(rows)
        results.to_csv(self._path(".csv"), index=False)
        return results

    def table(self, title, frame):
        frame = frame.astype(object).fillna("").reset_index()
        lines = [frame.columns, ["---"] * frame.shape[1], *frame.to_numpy()]
        rows = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
        self.sections.append(f"## {title}\n\n{rows}")

    def plot(self, title, panels, x, y, **axis_settings):
        """Side by side, each panel's mean of y against x, with a line for each method."""
        figure = Figure((3.8 * len(panels) + 1.6, 3.4), layout="constrained")
        methods = pd.concat(panels.values())["method"].unique().tolist()
        lines = {}
        every = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (heading, results) in zip(every, panels.items(), strict=True):
            for method, own in results.groupby("method", sort=False):
                number = methods.index(method)
                style = {"color": f"C{number}", "marker": "os^vDPX*<>"[number], "markersize": 4}
                (lines[method],) = axes.plot(own.groupby(x)[y].mean(), **style)
            axes.set(title=heading, xlabel=x, **axis_settings)
            axes.grid(alpha=0.3)
        every[0].set_ylabel(y)
        figure.legend(lines.values(), lines, loc="outside right center", fontsize=8)
        path = self._path(f"-{sum(each.startswith('![') for each in self.sections) + 1}.png")
        figure.savefig(path, dpi=85)
        self.sections.append(f"![{title}]({path.name})")

    def write(self, introduction):
        path = self._path(".md")
        path.write_text("\n\n".join([f"# {introduction.strip()}", *self.sections]) + "\n", "utf-8")
        return path

    def _path(self, ending):
        self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder / f"{self.name}{ending}"
