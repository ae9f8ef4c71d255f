import numpy as np

from nearkin import KNeighborsClassifier, RadiusNeighborsClassifier


def test_users_text_stays_text():
    explanation = KNeighborsClassifier(1).fit([[0], [5]], ["<b>$x$</b>", "\x1b[31mred\n"]).explain([[0], [5]])
    assert "\x1b" not in repr(explanation)
    assert r"\x1b[31mred\n" in repr(explanation)
    assert "<b>" not in explanation._repr_html_()
    assert "&lt;b&gt;" in explanation._repr_html_()


def test_long_explanations_print_short_but_keep_every_row():
    X = np.arange(100)[:, None]
    explanation = KNeighborsClassifier(31).fit(X, X[:, 0] % 2).explain(X[:8])
    assert "... and 19 more\n" in repr(explanation)
    assert "3 more queries" in repr(explanation)
    assert list(explanation.to_frame().columns) == ["query", "id", "distance", "target", "weight"]
    assert len(explanation.to_frame()) == 8 * 31


def test_a_query_out_of_reach_says_so():
    model = RadiusNeighborsClassifier(outlier_label=1).fit([[0], [1]], [0, 1])
    assert repr(model.explain([[9]])) == "Query 0: prediction 1\n  No stored row is in reach."
