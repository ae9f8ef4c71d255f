import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars as pl
import pytest

import nearkin
from nearkin.report.teaching import QUESTIONS

MARKUP, DOLLARS = "<script>alert(1)</script>", '$a^^$ "&" 価格\x01'


class Page(HTMLParser):
    """A report's text, tags and tables, the text of its pictures, and the most marks in any of them."""

    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.addresses, self.tables, self.drawn = "", set(), [], [], []
        self.marks = 0
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag == "img":
            image = ElementTree.fromstring(base64.b64decode(self.addresses[-1].partition(",")[2]))
            self.drawn += [each.text for each in image.iterfind(".//{*}text")]
            self.marks = max(self.marks, len(image.findall(".//{*}use")))

    def handle_data(self, data):
        self.text += data
        if self.lasttag in ("td", "th") and data.strip():
            self.tables[-1][-1].append(data)


@pytest.fixture(scope="module")
def table():
    r = np.random.default_rng(0)
    frame = pd.DataFrame({MARKUP: r.normal(size=90), DOLLARS: r.normal(size=90), "kind": r.choice(["<i>", "$"], 90)})
    frame.loc[3, DOLLARS] = np.nan
    return frame.assign(name=[f"<u>{row}" for row in range(90)])


@pytest.fixture(scope="module")
def classes(table, tmp_path_factory):
    y = pd.Series(np.where(table[MARKUP] > 0, "<b>", "$x^^$"), name="</title><em>\x1b[2J")
    y[table[MARKUP].idxmax()] = "$x^^$"
    path = tmp_path_factory.mktemp("report") / "classes.html"
    model = nearkin.TableClassifier(id_column="name")
    result = nearkin.write_report(table, y, path, model, cv=2, source="<s>.csv", full=True, show_rows=True)
    return Page(path), result, y


def test_the_page_has_every_section_and_the_evaluations_scores(classes):
    page, result, _ = classes
    for title in ("Verdict", "Columns that matter", "Confusion", "Calibration", *QUESTIONS, "The worst miss"):
        assert title in page.text
    assert "could not be worked out" not in page.text
    assert f"right {result.score:.1%} of the time" in page.text
    assert [row[1][:5] for row in page.tables[0][1:]] == [f"{each['score']:.3f}" for each in result.scores.values()]
    assert f"relies most on “{MARKUP}”" in page.text


def test_users_text_stays_text_and_nothing_is_fetched(classes):
    page = classes[0]
    assert not page.tags & {"script", "b", "i", "u", "s", "em", "link", "iframe"}
    assert all(address.startswith(("data:image/svg+xml;base64,", "#")) for address in page.addresses)
    assert r"Predicting </title><em>\x1b[2J" in page.text
    assert not {"\x1b", "\x01"} & set(page.text)
    assert {MARKUP, DOLLARS.replace("\x01", r"\x01"), "<b>", "$x^^$"} <= set(page.drawn)


def test_quoted_rows_are_the_tables_own(classes, table):
    page, result, y = classes
    suspects = next(each for each in page.tables if "neighbours say" in each[0])
    assert suspects[1][0] == f"<u>{table[MARKUP].idxmax()}"
    for headings, query, *neighbours in page.tables[-3:]:
        train = next(train for train, test in result.folds if int(query[0][3:]) in test)
        for cells in neighbours:
            row = int(cells[0][3:])
            assert row in train
            assert (cells[3], cells[headings.index(MARKUP)]) == (y[row], f"{table[MARKUP][row]:.5g}")


@pytest.mark.parametrize(
    ("estimator", "heading"), [(nearkin.KNeighborsRegressor(), "distance"), (nearkin.LeastSquaresRegressor(), "value")]
)
def test_a_regression_by_another_model(table, tmp_path, estimator, heading):
    X, y = pl.from_pandas(table[:40]), 3 * table[MARKUP].to_numpy()[:40]
    names = np.arange(1000, 1040)
    nearkin.write_report(X, y, tmp_path / "r.html", estimator, cv=2, target="price", row_names=names, show_rows=True)
    page = Page(tmp_path / "r.html")
    assert "Residuals" in page.text
    assert "predicted price" in page.drawn
    assert heading in page.tables[-1][0]
    assert re.search(r"For row 10\d\d the model", page.text)


def test_a_tiny_table_gets_what_can_be_said(tmp_path):
    nearkin.write_report({"x": [1.5, 2, 3, 7, 8, 9]}, list("aaabbb"), tmp_path / "r.html", full=True, show_rows=True)
    assert "needs at least 12 rows; got 6" in Page(tmp_path / "r.html").text


def test_a_failure_leaves_the_old_page(tmp_path):
    (path := tmp_path / "r.html").write_text("old")
    with pytest.raises(ValueError, match="level"):
        nearkin.write_report(np.eye(9), np.arange(9.0), path, level=90)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_comparables_have_votes_and_adjusted_values_and_no_weightless_row(table, tmp_path):
    y, weights = 3 * table[MARKUP].round(3), np.arange(90) % 3
    model = nearkin.TableRegressor(attribute_weights="uniform", id_column="name", local_model="linear")
    nearkin.write_report(
        table, y, tmp_path / "r.html", model, cv=2, target="price", sample_weight=weights, show_rows=True
    )
    page = Page(tmp_path / "r.html")
    for headings, query, *neighbours in page.tables[-3:]:
        assert headings[2:5] == ["vote", "price", "adjusted"]
        for name, _, vote, price, adjusted, *_ in neighbours:
            assert weights[int(name[3:])] > 0 <= float(vote[:-1])
            assert abs(float(adjusted) - float(query[3])) <= abs(float(price) - float(query[3])) + 0.1


def test_no_row_is_quoted_or_drawn_unless_asked(tmp_path):
    r = np.random.default_rng(0)
    staff = pd.DataFrame({"name": [f"Person{row}" for row in range(90)], "age": r.uniform(20, 60, 90).round(3)})
    staff["bonus"] = r.integers(100, 999, 90).astype(object)
    staff.loc[5, "bonus"] = "ask Person5"
    salary = pd.Series((1000 * staff["age"] + r.normal(0, 900, 90)).round(), name="salary")
    salary[7] = 987_654
    with pytest.warns(nearkin.CellWarning, match="ask Person5"):
        nearkin.write_report(staff, salary, tmp_path / "r.html", cv=2, full=True, row_names=staff["name"])
    page = Page(tmp_path / "r.html")
    words = set(re.findall(r"[\w.,]*\w", " ".join([page.text, *filter(None, page.drawn)])))
    assert "Which labels look wrong" in page.text
    assert "could not be worked out" not in page.text
    assert not words & {*staff["name"], *map(str, staff["age"]), *(f"{each:,.0f}" for each in salary)}
    assert page.marks < len(staff)


def test_the_default_report_fits_nothing_but_its_folds(tmp_path, monkeypatch):
    fitted, fit = [], nearkin.KNeighborsRegressor.fit

    def counted(self, X, *others, **named):
        fitted.extend([len(X)] * (self.n_neighbors == 7))
        return fit(self, X, *others, **named)

    monkeypatch.setattr(nearkin.KNeighborsRegressor, "fit", counted)
    X = np.random.default_rng(0).normal(size=(100, 2))
    nearkin.write_report(X, X[:, 0], tmp_path / "r.html", nearkin.KNeighborsRegressor(7))
    text = Page(tmp_path / "r.html").text
    assert fitted == [80] * 5
    assert "Coverage by size of prediction" in text
    assert not any(question in text for question in QUESTIONS)


def test_a_rare_class_gets_precision_and_recall_by_threshold(tmp_path):
    r = np.random.default_rng(0)
    X = r.normal(size=(600, 2))
    y = np.where(X[:, 0] + r.normal(0, 0.5, 600) > 1.8, "fraud", "fine")
    result = nearkin.write_report(X, y, tmp_path / "r.html", nearkin.KNeighborsClassifier(40), cv=2)
    page = Page(tmp_path / "r.html")
    assert page.tables[0][0][0] == "log loss"
    thresholds = next(each for each in page.tables if "recall" in each[0])
    assert [row[3] for row in thresholds[1:]] == [f"{each:.1%}" for each in result.by_threshold()["recall"]]
    assert "The class “fraud” is rare" in page.text
    assert all(caution in page.text for caution in result.cautions)
