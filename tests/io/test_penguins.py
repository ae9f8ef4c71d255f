import nearkin


def test_the_table_has_its_published_counts():
    penguins = nearkin.load_penguins()
    assert penguins["species"].value_counts().to_dict() == {"Adelie": 152, "Gentoo": 124, "Chinstrap": 68}
    assert penguins.isna().sum().tolist() == [0, 0, 2, 2, 2, 2, 11, 0]
    assert penguins["bill_length_mm"].dtype == float
