"""The page for one answer: its figures against the model's own, what it leaves out, and its life in a browser."""

import html
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics.pairwise import haversine_distances

import nearkin

MARKUP = "</script><img src=x onerror=alert(1)>\"'&"
r = np.random.default_rng(0)
HOUSES = pd.DataFrame(
    {
        "ref": [f"<u>H{row:03}" for row in range(120)],
        "owner_email": [f"owner{row}@example.org" for row in range(120)],
        "sex": r.choice(["female", "male"], 120),
        "area": r.integers(50, 200, 120),
        MARKUP: r.choice([f"a{MARKUP}", "plain"], 120),
        "lat": 52.5 + r.normal(0, 0.01, 120),
        "lon": 13.4 + r.normal(0, 0.01, 120),
        "sold": pd.Timestamp("2023-01-01") + pd.to_timedelta(r.permutation(700)[:120], "D"),
    }
)
PRICES = (2000 * HOUSES["area"] + 60_000 * (HOUSES[MARKUP] == "plain") + r.normal(0, 9000, 120)).round().rename("price")
QUERIES = HOUSES[:3]

pytestmark = pytest.mark.filterwarnings("ignore::nearkin.CellWarning")


@pytest.fixture(scope="module")
def model():
    weights = {"area": 1, MARKUP: 1, "lat": 0.2, "lon": 0.2, "sold": 0.1, "sex": 0}
    return nearkin.TableRegressor(20, attribute_weights=weights, id_column="ref").fit(HOUSES[3:], PRICES[3:])


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("answer") / "houses.html"
    model.explain(QUERIES).to_html(path, names=[MARKUP, "second", "third"])
    return path


def page_of(explanation, tmp_path, **options):
    explanation.to_html(tmp_path / "page.html", **options)
    return (tmp_path / "page.html").read_text(encoding="utf-8")


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<(style|script)>.*?</\1>|<[^>]*>", " ", markup, flags=re.S)).split())


def lines_of(markup, kind):
    """The cells of each line in the page's first table of this kind, as markup."""
    table = re.search(rf'class="[^"]*{kind}".*?</table>', markup, re.S)[0]
    return [re.findall(r"<t[hd]\b.*?</t[hd]>", row, re.S) for row in re.findall(r"<tr.*?</tr>", table, re.S)]


def number(markup):
    return float(re.sub(r"[^\d.-]", "", text_of(markup).replace("−", "-")) or 0)


def test_the_grid_shows_the_main_comparables_and_adds_up(model, path):
    headings, targets, *items, net, adjusted, weights = lines_of(path.read_text(encoding="utf-8"), "comparables")
    explanation = model.explain(QUERIES[:1])
    main = explanation.to_frame().nlargest(6, "vote")
    assert [text_of(each).split()[1] for each in headings[2:8]] == main["id"].tolist()
    assert [number(each) for each in targets[2:8]] == main["target"].tolist()
    assert [number(each) for each in adjusted[2:8]] == main["adjusted"].round().tolist()
    amounts = {
        text_of(line[0]): [number("".join(re.findall(r"<span.*</span>", each))) for each in line[2:]] for line in items
    }
    by_area = explanation.adjustments().query("column == 'area'").set_index("id")["amount"]
    assert amounts["area"][:6] == by_area.reindex(main["id"], fill_value=0).round().tolist()
    assert np.sum(list(amounts.values()), axis=0).tolist() == [number(each) for each in net[2:]]
    for own, change, moved in zip(targets[2:], net[2:], adjusted[2:], strict=True):
        assert number(own) + number(change) == number(moved)
    # The weights are written to a tenth of a percent.
    mean = np.average([number(each) for each in adjusted[2:]], weights=[number(each) for each in weights[2:]])
    assert mean == pytest.approx(explanation.predictions[0], rel=1e-3)


def test_the_answer_its_effects_and_its_map_are_the_models(model, path):
    markup, (low, high) = path.read_text(encoding="utf-8"), model.predict_interval(QUERIES)[0]
    assert f"{model.predict(QUERIES)[0]:,.0f} 90% prediction interval: {low:,.0f} to {high:,.0f}" in text_of(markup)
    *steps, total = [number(line[-1]) for line in lines_of(markup, "bars")]
    assert sum(steps) == total == round(model.predict(QUERIES)[0])
    nearest = model.explain(QUERIES[:1]).to_frame().nlargest(1, "vote").iloc[0]
    places = np.radians([QUERIES.loc[0, ["lat", "lon"]].astype(float), nearest[["lat", "lon"]].astype(float)])
    distance, unit, direction, date = re.search(r"This query 1 ([\d.]+) (k?m) (\w+), (\S+)", text_of(markup)).groups()
    metres = 6371e3 * haversine_distances(places)[0, 1]
    assert float(distance) * {"m": 1, "km": 1000}[unit] == pytest.approx(metres, rel=0.01)
    north, east = places[1] - places[0]
    assert set(direction) <= {"N" if north > 0 else "S", "E" if east > 0 else "W"}
    assert date == str(nearest["sold"].date())


def test_the_page_holds_only_what_the_answer_rests_on(model, tmp_path):
    explanation = model.explain(QUERIES[:1])
    markup = page_of(explanation, tmp_path)
    assert set(re.findall(r"H\d{3}", markup)) == {each[3:] for each in explanation.to_frame().nlargest(6, "vote")["id"]}
    assert not re.search(r"example\.org|male|52\.[45]\d|13\.[34]\d", markup)
    assert not re.search(r"H\d{3}", page_of(explanation, tmp_path, show_ids=False))


def test_a_decision_shows_its_threshold_and_the_class_that_it_is_about(tmp_path):
    X, labels = HOUSES[["area", MARKUP]], np.where(PRICES + r.normal(0, 5e4, 120) > 3e5, "<b>dear", "cheap")
    explanation = nearkin.TableClassifier(20).fit(X[3:], labels[3:]).explain(X[:1]).with_threshold("<b>dear", 0.001)
    markup = page_of(explanation, tmp_path, target="band")
    chance = f"{explanation.probabilities[0, 0]:.1%}"
    assert f"Prediction of band Query 0 <b>dear Probability: {chance} The answer is “<b>dear” if" in text_of(markup)
    assert f"This query {chance}" in text_of(markup)
    assert f"This query {explanation.probabilities[0, 1]:.1%}" in text_of(page_of(explanation, tmp_path, of="cheap"))
    assert "<b>" not in markup


def test_dates_outputs_exposure_gaps_and_queries_without_an_answer(tmp_path):
    X, fixed = HOUSES[["area", "sex"]][:40], {"n_neighbors": 4, "attribute_weights": "uniform"}
    gaps = pd.DataFrame({"area": [np.nan, 90], "sex": ["male", "unknown"]})
    dated = nearkin.TableRegressor(**fixed).fit(X, HOUSES["sold"][:40]).explain(gaps)
    assert str(pd.Timestamp(dated.predictions[0]).date()) in text_of(page_of(dated, tmp_path))

    both = nearkin.TableRegressor(**fixed).fit(X, np.c_[PRICES[:40], -PRICES[:40] / 1e9])
    with pytest.warns(UserWarning, match="(?i)no stored row"):
        explanation = both.explain(gaps, same="sex")
    text = text_of(page_of(explanation, tmp_path, target=["price", "tiny"]))
    assert f"Estimate of price Query 0 {explanation.predictions[0, 0]:,.0f}" in text
    assert "Estimate of tiny Query 0 −0.000" in text
    assert "Query 1 No answer" in text
    assert "Comparables had to have the query's own sex" in text

    years = r.integers(1, 4, 40)
    rates = nearkin.TableRegressor(**fixed).fit(X, PRICES[:40] * years, exposure=years)
    lines = lines_of(page_of(rates.explain(X[:1], exposure=[9]), tmp_path), "comparables")
    exposure = next(line for line in lines if text_of(line[0]) == "exposure")
    assert text_of(exposure[1]) == "9"
    assert all("+" in each for each in exposure[2:])


def test_other_models_get_the_parts_that_apply(tmp_path):
    X = np.arange(103.0)[:, None]
    votes = nearkin.KNeighborsClassifier(3).fit(X, ["a", "a", *"b" * 101]).explain(X)
    with pytest.warns(UserWarning, match="first 100 of 103"):
        markup = page_of(votes, tmp_path)
    assert markup.count("<option>") == 100
    assert "a 66.7% b 33.3%" in text_of(markup)
    assert votes._repr_html_().count("<option>") == 5
    terms = nearkin.LeastSquaresRegressor().fit(X, 3 * X[:, 0] - 200).explain([[500]])
    assert re.search(r"What moved the answer \S+ \+1,500 \S+ −200", text_of(page_of(terms, tmp_path)))
    with pytest.raises(ValueError, match="each of the 1 queries"):
        terms.to_html(tmp_path / "page.html", names=["a", "b"])


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=["--disable-gpu", *offline])
        yield browser
        browser.close()


@pytest.fixture
def tab(browser, path):
    """The page, open in a browser. It must raise no error or dialog, and ask for nothing but local pages."""
    tab, events = browser.new_page(), []
    for kind in ("console", "pageerror", "dialog"):
        tab.on(kind, lambda event: events.append(event))
    tab.on("request", lambda request: re.fullmatch(r"file:.*\.html", request.url) or events.append(request))
    tab.goto(path.as_uri())
    yield tab
    tab.close()
    assert not events


def test_the_keyboard_alone_chooses_a_query_and_tries_other_values(tab, model):
    assert tab.locator(".sheet:visible .name").inner_text() == MARKUP
    assert tab.locator("img, u").count() == 0
    for key in ("Tab", "ArrowDown"):
        tab.keyboard.press(key)
    assert tab.locator(".sheet:visible .answer").inner_text() == f"{model.predict(QUERIES)[1]:,.0f}"
    tab.keyboard.press("Tab")
    tried = set()
    for _ in range(3):
        for key in ("Tab", "ArrowLeft"):
            tab.keyboard.press(key)
        control = tab.locator(".what-if:has(:focus)")
        column = control.locator("legend").inner_text()
        value, answer = re.match(r"(.*) → (\S+) \((?!as asked)", control.locator("output").inner_text()).groups()
        changed = QUERIES[1:2].assign(**{column: float(value) if column == "area" else value})
        assert answer == f"{model.predict(changed)[0]:,.0f}"
        tried.add(column)
    assert tried == {"area", MARKUP, "sold"}


def test_it_fits_a_phone_and_prints_on_one_sheet_of_a4(tab):
    tab.set_viewport_size({"width": 320, "height": 600})
    assert tab.evaluate("document.documentElement.scrollWidth") == 320
    # The printable width of A4 is 182 mm, and nothing may need scrolling there.
    tab.set_viewport_size({"width": 688, "height": 1000})
    tab.emulate_media(media="print")
    assert tab.evaluate("document.documentElement.scrollWidth") == 688
    assert tab.locator(".signature:visible").count() == 1
    assert tab.locator("select:visible, input:visible").count() == 0
    printed = tab.pdf(prefer_css_page_size=True)
    assert len(re.findall(rb"/MediaBox \[0 0 59[45][.\d]* 84[12][.\d]*\]", printed)) == 1


def test_two_answers_in_one_notebook_leave_each_other_and_the_notebook_alone(tab, model, tmp_path):
    fragment = model.explain(QUERIES[:2])._repr_html_()
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8"><h1>Notes</h1>{fragment}{fragment}', "utf-8")
    tab.goto((tmp_path / "notebook.html").as_uri())
    tab.locator("select").last.select_option(index=1)
    assert tab.locator(".sheet:visible .name").all_inner_texts() == ["Query 0", "Query 1"]
    assert tab.evaluate("getComputedStyle(document.querySelector('h1')).fontSize") == "32px"
