import shutil
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from mtl_dask import (
    Dataset,
    DirtyRegressor,
    MultiTaskPSVC,
    MultiTaskPSVR,
    MultiTaskSearchCV,
    backtest,
    evaluate,
    load,
)
from mtl_dask.report import Section, lines, render_backtest, render_report
from mtl_dask.selection.surface import likelihood_surface
from tests.nights import Chain, command, day

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "ignore::mtl_dask.estimators.search.GridEdgeWarning"
)

POOLING = {"multi-task": "partial", "pooled": "full", "separate": "none"}
MARKUP = '<script>document.title = "ran"</script><img src="http://127.0.0.1:9/x"> $x^$ {{ 1 }}'
QUIET = ["gpu", "quic", "background-networking", "component-update", "sync"]


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH")
    flags = ["--no-first-run", *(f"--disable-{feature}" for feature in QUIET)]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Open a report, and check that it asks for nothing and that its images draw."""
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))

    def show(html):
        path = tmp_path / "report.html"
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
        assert {url for url in requests if not url.startswith("data:")} == {path.as_uri()}
        assert errors == []
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return page

    yield show
    page.close()


def section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def cells(page, title):
    rows = section(page, title).locator("tr:has(td)").all()
    return [row.locator("td").all_text_contents() for row in rows]


def stores(count=1500, tasks=25):
    rng = np.random.default_rng(0)
    X, task = rng.normal(size=(count, 3)), rng.integers(tasks, size=count)
    y = X @ [1, -1, 0] + X[:, 0] * np.sin(task) + rng.normal(size=count) * (1 + 5 * (task == 3))
    names = np.where(task == 3, MARKUP, task.astype(str))
    return pd.DataFrame(X, columns=["price", MARKUP, "rain"]).assign(store=names), y


def test_a_full_report_shows_the_numbers_and_keeps_text_as_text(show):
    X, y = stores()
    models = {
        name: MultiTaskPSVR("store", pooling=pooling, covariance="isotropic").fit(X, y)
        for name, pooling in POOLING.items()
    }
    scores, own = evaluate(models, X, y), models["multi-task"]
    extra = [
        Section("Drift", MARKUP, [{MARKUP: MARKUP, "rows": 1200}, {MARKUP: "b", "shift": 0.5}]),
        Section("Rejected", table={"Version": 3, "Pinned": False}, tone="bad"),
    ]
    options = {"moments": own._moments, "seconds": {MARKUP: 1.5, "fit": 0.25}, "sections": extra}
    page = show(render_report(MARKUP, own.model_, scores, **options))

    assert page.locator("h2").all_text_contents() == [
        *["Rejected", "Accuracy", "Gain by task", "Worst tasks", "Residuals", "Tuning"],
        *["Coefficients", "Drift", "Time"],
    ]
    assert page.title() == page.locator("h1").text_content() == MARKUP
    assert (page.locator("script").count(), page.locator("img").count()) == (0, 3)
    assert cells(page, "Worst tasks")[0][0] == cells(page, "Time")[0][0] == MARKUP
    assert cells(page, "Drift") == [[MARKUP, "1,200", "–"], ["b", "–", "0.5000"]]
    assert cells(page, "Rejected") == [["Version", "3"], ["Pinned", "no"]]
    rmse = [np.sqrt(np.mean((model.predict(X) - y) ** 2)) for model in models.values()]
    assert cells(page, "Accuracy")[0] == ["RMSE", *(f"{value:.3f}" for value in rmse)]
    name, shared, *_ = cells(page, "Coefficients")[1]
    assert name == MARKUP
    assert float(shared.replace("−", "-")) == pytest.approx(own.shared_coef_[1], rel=1e-3)
    assert "below that of pooled" in section(page, "Accuracy").text_content()
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


@pytest.mark.parametrize(("edges", "grid"), [([0], None), ([-1, 1], {"nu": [1], "lam": [1, 9]})])
def test_a_classifier_with_a_search(show, edges, grid):
    X, y = stores()
    y = np.array(["low", MARKUP, "top"])[np.digitize(y, edges)]
    search = MultiTaskSearchCV(MultiTaskPSVC("store"), grid, scoring="auc").fit(X, y)
    scores = {"multi-task": evaluate(search, X, y)}
    page = show(render_report("classes", search.model_, scores, search=search.result_))
    text = section(page, "Tuning").text_content()
    assert f"AUC is best, at {search.best_score_:.4f}" in text
    assert ("grid's edge" in text) == (search.result_.edge is not None)
    assert section(page, "Calibration").locator("img").count() == 1
    assert page.locator("script").count() == 0


def test_a_sparse_model_shows_whose_features_are_whose(show, tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(1200, 3)), columns=["common", "local", "idle"])
    store = np.tile(["north", "south", "east", MARKUP], 300)
    y = X["common"] + 2 * X["local"] * (store == MARKUP)
    DirtyRegressor("store", lambda_b=0.5, lambda_s=0.2).fit(X.assign(store=store), y).save(
        tmp_path / "m"
    )
    page = show(render_report("sparse", load(tmp_path / "m").model_))
    common, local = cells(page, "Shared and task-specific features")
    assert (common[:2], local) == (["common", "all tasks (shared)"], ["local", "one task", MARKUP])
    assert "Fixed: λ block = 0.5 and λ sparse = 0.2" in section(page, "Tuning").text_content()
    assert "has not been scored" in section(page, "Accuracy").text_content()


def test_the_page_is_small_at_50_000_tasks(show):
    rng = np.random.default_rng(0)
    X, task = rng.normal(size=(200_000, 2)), np.r_[:50_000, rng.integers(20_000, size=150_000)]
    data = Dataset.from_arrays(X, X[:, 0] * np.sin(task) + rng.normal(size=len(X)), task)
    models = {
        name: MultiTaskPSVR(nu=1, lam=5e4, pooling=p).fit(data) for name, p in POOLING.items()
    }
    scores, own = evaluate(models, data), models["multi-task"]
    extra = [Section("Every task", table=scores["pooled"].per_task.reset_index())]
    html = render_report("many", own.model_, scores, moments=own._moments, sections=extra)
    assert len(html.encode()) < 1_000_000
    page = show(html)
    assert "of 50,000 tasks" in section(page, "Gain by task size").text_content()
    assert "Showing 100 of 50,000 rows" in section(page, "Every task").text_content()


@pytest.mark.filterwarnings("ignore::mtl_dask.errors.NewTaskWarning")
@pytest.mark.parametrize("kind", [MultiTaskPSVR, MultiTaskPSVC])
def test_a_few_rows_of_new_tasks_and_one_outcome_still_give_a_page(kind):
    X, y = stores(200)
    models = {name: kind("store", pooling=p).fit(X, 1 * (y > 0)) for name, p in POOLING.items()}
    scores = evaluate(models, X.iloc[[0, 0]].assign(store=["new", "newer"]), [1, 1])
    assert "Scored on 2 rows of 2 tasks" in render_report("few", models["pooled"].model_, scores)


def test_the_likelihood_surface_is_that_of_the_gaussian_model():
    X, y = stores(60, tasks=3)
    options = {"nu": 0.5, "lam": 6.0, "standardize": False, "intercept": "penalized"}
    model = MultiTaskPSVR("store", **options).fit(X, y)
    points = likelihood_surface(model.model_, model._moments).points
    rows, store = X.drop(columns="store").to_numpy(), X["store"].to_numpy(str)
    gram, same = rows @ rows.T, store[:, None] == store

    def deviance(nu, lam):
        covariance = np.eye(60) + nu * gram + same * (gram + 1) * 3 * nu / lam
        return 60 * np.log(y @ np.linalg.solve(covariance, y)) + np.linalg.slogdet(covariance)[1]

    expected = np.vectorize(deviance)(points["nu"], points["lam"])
    np.testing.assert_allclose(points["deviance"], expected - expected.min(), atol=1e-5)


def weekly(weeks, shops=30):
    rng = np.random.default_rng(0)
    shop, week = np.tile(np.arange(shops), weeks), np.arange(weeks).repeat(shops)
    rows = pd.DataFrame({"store": np.where(shop == 3, MARKUP + "\x00売", shop.astype(str))})
    rows["day"], rows["price"] = pd.to_datetime(list(map(day, 7 * week))), rng.random(len(shop))
    return rows.assign(units=20 + shop - 5 * rows.price + rng.normal(size=len(shop)))


@pytest.fixture
def drawn(monkeypatch):
    """The line charts that were last drawn, by title."""
    charts, original = {}, lines.draw

    def draw(description, rows, x):
        charts.update({chart.title: chart for _, row in rows for chart in row})
        return original(description, rows, x)

    monkeypatch.setattr(lines, "draw", draw)
    return charts


def test_a_line_chart_puts_each_value_beside_its_label():
    values = pd.DataFrame({"a": [-20, np.nan, 40, 0]}, [1, 2, 3, 7])
    svg = ElementTree.fromstring(
        lines.draw("", [(150, [lines.Chart("", values)])], values.index).svg
    )
    labels = {text.text: text.attrib for text in svg.iterfind(".//{*}text")}
    points = [point.split(",") for point in svg.find(".//{*}polyline").get("points").split()]
    pairs = [("1", "−20"), ("3", "40"), ("7", "0")]
    expected = [(float(labels[x]["x"]), float(labels[y]["y"]) - 3) for x, y in pairs]
    np.testing.assert_allclose(np.array(points, float), expected, atol=0.11)


def test_one_scored_row_of_each_task_supports_few_sections(show, tmp_path):
    chain = Chain(tmp_path, report="report.html")
    chain.drop("all", weekly(5))
    chain.run()
    page = show((tmp_path / "report.html").read_text())
    titles = {*page.locator("h2").all_text_contents()}
    assert "Gain by task" in titles
    assert not titles & {"Gain by task size", "Worst tasks", "Actual and forecast"}
    assert [row[0] for row in cells(page, "Accuracy")] == ["RMSE", "MAE", "R²"]
    assert "–" not in page.locator("dl").text_content()


def test_the_plots_are_of_the_trial_and_then_of_what_served(show, tmp_path, drawn):
    chain, rows = Chain(tmp_path, report="report.html"), weekly(20)
    name, weeks = rows.store[3], [week for _, week in rows.groupby("day")]
    chain.drop("first", pd.concat(weeks[:15]))
    chain.run()
    earlier, held = pd.concat(weeks[:12]), pd.concat(weeks[12:15])
    trial = MultiTaskPSVR("store").fit(earlier[["store", "price"]], earlier.units)
    held["forecast"] = trial.predict(held[["store", "price"]])
    sums = held.groupby("day")[["units", "forecast"]].sum()
    np.testing.assert_allclose(drawn["Total, all tasks"].lines, sums, 1e-5)
    largest = earlier.groupby("store").units.sum().nlargest(4).index
    assert list(drawn)[1:5] == [f"Task {store}" for store in largest]
    band = trial.predict_quantiles(held[held.store == "29"][["store", "price"]], [0.05, 0.95])
    np.testing.assert_allclose(drawn["Task 29"].band, band.T, 1e-4)
    wape = (held.forecast - held.units).abs().groupby(held.day).sum() / sums.units
    np.testing.assert_allclose(drawn["WAPE, %"].lines["multi-task"], 100 * wape, 1e-3)

    chain.configure(report_tasks=[name, 7])
    chain.drop("second", later := pd.concat(weeks[15:]))
    chain.run()
    assert drawn["Task 7"].lines.index.tolist() == sorted({*later.day})
    own = later[later.store == name]
    np.testing.assert_allclose(drawn[f"Task {name}"].lines.forecast, chain.model(1).predict(own))
    page = show((tmp_path / "report.html").read_text())
    assert cells(page, "Accuracy across versions")[0][:4] == [
        "1",
        *map(str, [day(105), day(133)]),
        "150",
    ]


def test_times_that_are_numbers_are_plotted_without_a_work_directory(tmp_path, drawn):
    rows = weekly(20).assign(day=lambda rows: rows.index / 7)
    rows.to_parquet(path := tmp_path / "rows.parquet")
    flags = ["--task", "store", "--target", "units", "--time", "day", "--model", "psvr"]
    out = ["--out", tmp_path / "model", "--report", tmp_path / "report.html"]
    assert command("fit", path, *flags, *out).code == 0
    assert drawn["Total, all tasks"].lines.actual.sum() == pytest.approx(rows.units[480:].sum())


@pytest.mark.parametrize("kind", [MultiTaskPSVR, MultiTaskPSVC])
def test_a_backtest_is_drawn_by_the_same_figures(show, kind):
    rows = weekly(20)
    y = rows.pop("units") if kind is MultiTaskPSVR else rows.pop("units") > 30
    result = backtest(kind("store"), rows, y, time_column="day", origins=2, horizon=21)
    page = show(render_backtest(MARKUP, result))
    assert page.locator("img").count() == 2
    first = result.overall.iloc[0, 1] * (100 if kind is MultiTaskPSVR else 1)
    assert float(cells(page, "Accuracy")[0][1]) == pytest.approx(first, rel=1e-3)
