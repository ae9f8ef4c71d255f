"""Where a table starts and ends in its file. In a table's text, `` / `` separates lines."""

from datetime import datetime

import pytest


def numbered(*columns):
    return {f"column_{number}": cells for number, cells in enumerate(columns, 1)}


TREES = numbered([5.1, 4.9, 4.7], [3.5, 3.0, 3.2], ["oak", "elm", "oak"])
DEPTHS = {"depth": [1.5, 2.5], "temp": [20, 19]}
TOWNS = {"Ort": ["Ulm", "Kiel", "Jena"], "Menge": [2, 3, 5]}


@pytest.mark.parametrize(
    ("content", "expected", "note"),
    [
        ("5.1,3.5,oak / 4.9,3.0,elm / 4.7,3.2,oak", TREES, "column_1"),
        ("5,1;3,5;oak / 4,9;3,0;elm / 4,7;3,2;oak", TREES, "column_1"),
        ("  5.1   3.5 oak /   4.9\t3.0 elm  /   4.7   3.2 oak", TREES, "column_1"),
        ("# Three trees / 5.1 3.5 oak / 4.9 3.0 elm / 4.7 3.2 oak", TREES, "column_1"),
        ("1,1,?,0 / 2,1,5,1", numbered([1, 2], [1, 1], [None, 5], [0, 1]), "column_1"),
        ("7 / 8 / 9", numbered([7, 8, 9]), "column_1"),
        ("5.1,3.5", numbered([5.1], [3.5]), "column_1"),
        ("p,x,s / e,x,y / p,b,s", numbered(list("pep"), list("xxb"), list("sys")), "column_1"),
        (
            '18.0  8  130.0\t"ford torino" / 15.0  6  ?\t"vw  golf"',
            numbered([18, 15], [8, 6], [130, None], ["ford torino", "vw  golf"]),
            "column_1",
        ),
        (
            "land,2019,2020 / Chile,3.5,4 / Peru,1,2",
            {"land": ["Chile", "Peru"], "2019": [3.5, 1], "2020": [4, 2]},
            "--no-header",
        ),
        ("400,402,404,406 / 3,1,4,1", {"400": [3], "402": [1], "404": [4], "406": [1]}, "--no-header"),
        ("depth temp / 1.5 20 / 2.5 19", DEPTHS, ""),
        ('a b / u "v w" / x y', {"a": ["u", "x"], "b": ["v w", "y"]}, ""),
        (
            "day  b / 2024-01-02 u / 2024-01-03 v",
            {"day": [datetime(2024, 1, 2), datetime(2024, 1, 3)], "b": ["u", "v"]},
            "",
        ),
        ("depth temp / 1,5 20 / 2,5 19", DEPTHS, ""),
        ('"depth" "temp"\r / 1.5 20\r / 2.5 19\r', DEPTHS, ""),
        ("# depth temp / 1.5 20 / 2.5 19", DEPTHS, ""),
        ("# logger 7 / # depth,temp / 1.5,20 / 2.5,19", {"# depth": [1.5, 2.5], "temp": [20, 19]}, "row 2 as the"),
        (
            "# logger 7, north field / depth,temp / 1.5,20 / # battery changed / 2.5,19",
            DEPTHS,
            "1 comment, first row 4",
        ),
        ('depth,temp / #2.0,21 / 1.5,20 / # a, "b, c / #a,b,c / 2.5,19 / # the end, really', DEPTHS, "4 comments"),
        ("# a line\n" * 300 + "depth,temp / 1.5,20 / 2.5,19", DEPTHS, "row 301 as the header"),
        ("```csv / depth,temp / 1.5,20 / 2.5,19 / ```", DEPTHS, "1 comment"),
        ("depth,temp / 1.5,20 / depth,temp / 2.5,19", DEPTHS, "1 repeated header, first row 3"),
        ("depth,temp / 1.5,20 / , /  / 2.5,19", DEPTHS, "2 empty rows, first row 3"),
        ("depth,temp / m,degC / 1.5,20 / 2.5,19", DEPTHS, "row 2 for units"),
        ("depth,temp / [m], / cm,K/s / 1.5,20 / 2.5,19", DEPTHS, "row 3 for units"),
        ("size,size / width,height / 1,2 / 3,4", {"size.width": [1, 3], "size.height": [2, 4]}, "row 2"),
        (
            "n,size,,kind / ,w,h, / 7,1,2,a / 8,3,4,b",
            {"n": [7, 8], "size.w": [1, 3], "size.h": [2, 4], "kind": ["a", "b"]},
            "row 2",
        ),
        ("a,,b, / lo,hi,lo,hi / 1,5,3,4", {"a.lo": [1], "a.hi": [5], "b.lo": [3], "b.hi": [4]}, "row 2"),
        ("Ort;Menge / Ulm;2 / Kiel;3 / Jena;5 / Summe;10", TOWNS, "row 5: set aside a row of totals"),
        ("Ort;Menge / Ulm;2 / Kiel;3 / Jena;5 / 合計;10,0", TOWNS, "totals"),
        ("Ort;Menge / Ulm;2 / Kiel;3 / Jena;5 / ;10", TOWNS, "totals"),
        (
            "Jahr;n / 2001;1,5 / 2002;2 / 2003;1.000 / Gesamt;1.003,5",
            {"Jahr": [2001, 2002, 2003], "n": [1.5, 2, 1000]},
            "totals",
        ),
        ("Ort;Menge / Ulm;2 / Kiel;3 / Jena;5 /  / Σύνολο;10", TOWNS, "totals"),
        ("Ort;Menge / Ulm;2 / Kiel;3 / Jena;5 /  / Total;12", TOWNS, "totals"),
        ("Ort;Menge / Ulm;2 / Kiel;3 / Jena;5 / Source: our survey", TOWNS, "a footer"),
        ("Ort;Menge / ;Stück / Ulm;2 / Kiel;3 / Jena;5", TOWNS, "row 2 for units"),
        ("Ort;Menge / name;kg / Ulm;2 / Kiel;3 / Jena;5", TOWNS, "row 2 for units"),
        ("year,n / 2001,2 / 2002,3 / Total,9", {"year": [2001, 2002], "n": [2, 3]}, "totals"),
        ("Ann,31,1.7 / Bob,45,1.8", numbered(["Ann", "Bob"], [31, 45], [1.7, 1.8]), "column_1"),
        ("x,y,x / 1,2,3", {"x.1": [1], "y": [2], "x.2": [3]}, "2 columns are named 'x'"),
        ("name age / Ann 31 / Bo 45", {"name age": ["Ann 31", "Bo 45"]}, "--separator space"),
        ("Ort;Menge / Insgesamt;10 / Ulm;2 / Kiel;3 / Jena;5", TOWNS, "row 2: set aside a row of totals"),
        ("Ort;Menge / Ulm;2 / Kiel;3 / Süd Summe;5 / Jena;5 / Ost Summe;5 / Gesamt;10", TOWNS, "first of 3 rows"),
        ("Ort;Menge / Ulm;2 / Kiel;3 / Jena;5 / Summe;10 / Mittelwert;3,33", TOWNS, "first of 2 rows"),
        ("Ort;Menge / Ulm;2 / Kiel;3 / Jena;5 / Summe;10 /  / Quelle: Amt", TOWNS, "a footer"),
        ("a,b,n / u,x,2 / v,y,3 / Totaal,alle,5", {"a": ["u", "v"], "b": ["x", "y"], "n": [2, 3]}, "totals"),
        ("#logger 7,north field / depth,temp / 1.5,20 / 2.5,19", DEPTHS, "row 2 as the header"),
        ("% from MATLAB / depth temp / 1.5 20 / 2.5 19", DEPTHS, "row 2 as the header"),
        ("# a, b, c / name,kind / Al,x / # since / Bo,y", {"name": ["Al", "Bo"], "kind": ["x", "y"]}, "1 comment"),
        ("TOA5,logger,v7 / depth,temp / m,degC / 1.5,20 / 2.5,19", DEPTHS, "row 3 for units"),
        ('"depth" "temp" / "a" 1.5 20 / "b" 2.5 19', {"column_1": ["a", "b"], **DEPTHS}, "the rows' names"),
        ("5.1\t3.5\toak / 4.9\t\t3.0\telm / 4.7\t3.2\toak", TREES, "column_1"),
        ("x / 1,5 / 2,5", {"x": [1.5, 2.5]}, "one column"),
    ],
)
def test_a_layout_is_read_with_a_note(read, content, expected, note):
    columns, notes = read(content)
    assert columns == expected
    assert note in notes and bool(note) == bool(notes)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Ort;Menge / Ulm;2 / Kiel;3 / Jena;5", TOWNS),
        ("a,n / u,0 / v,1 / w,0 / z,1", {"a": list("uvwz"), "n": [0, 1, 0, 1]}),
        ("a,n / u,1 / v,2 / w,3 / u,6", {"a": list("uvwu"), "n": [1, 2, 3, 6]}),
        ("a,n / u,1 / v,2 / Total Recall,3 / w,4", {"a": ["u", "v", "Total Recall", "w"], "n": [1, 2, 3, 4]}),
        (
            "a,n / u,1 / v,2 / average,3 / u,4 / average,9",
            {"a": ["u", "v", "average", "u", "average"], "n": [1, 2, 3, 4, 9]},
        ),
        ("day / 05 Jan 2025 / 09 Mar 2024", {"day": [datetime(2025, 1, 5), datetime(2024, 3, 9)]}),
        (
            "x\tday / 1.5\t18 Feb 2024 / 2.5\t10 Jul 2024",
            {"x": [1.5, 2.5], "day": [datetime(2024, 2, 18), datetime(2024, 7, 10)]},
        ),
        ("id,codes / a,1 2 3 / b,4 5 6", {"id": ["a", "b"], "codes": ["1 2 3", "4 5 6"]}),
        ("x,y,z / 1,2,3 / 4,5,6 / 7,,", {"x": [1, 4, 7], "y": [2, 5, None], "z": [3, 6, None]}),
        ("% cover,n / 5,1 / 7,2", {"% cover": [5, 7], "n": [1, 2]}),
        ("colour,n / #ff0000,1 / #00ff00,", {"colour": ["#ff0000", "#00ff00"], "n": [1, None]}),
        ("#,name / 1,Ann / 2,Bo", {"#": [1, 2], "name": ["Ann", "Bo"]}),
        ("# of rooms,kind / 3,flat / 5,house", {"# of rooms": [3, 5], "kind": ["flat", "house"]}),
        ("#tag,mood / #sun,good / #rain,bad", {"#tag": ["#sun", "#rain"], "mood": ["good", "bad"]}),
        ("n,m / #N/A,1 / 2,3", {"n": [None, 2], "m": [1, 3]}),
        ('note,n / "a\r / # b",1\r / "c\rd",2', {"note": ["a\r\n# b", "c\rd"], "n": [1, 2]}),
        ("address / 12 Main St / 3 Elm Rd", {"address": ["12 Main St", "3 Elm Rd"]}),
        ("full name / Ann Lee / Bo Ek", {"full name": ["Ann Lee", "Bo Ek"]}),
        ("x / 1 234 / 5 678", {"x": [1234, 5678]}),
        ("room no\tarea m2 / Room 5\t3 / Room 6\t4", {"room no": ["Room 5", "Room 6"], "area m2": [3, 4]}),
    ],
)
def test_data_that_only_resembles_a_layout_is_kept(read, content, expected):
    assert read(content) == (expected, "")


def test_a_word_in_the_first_row_is_not_taken_for_a_unit(read):
    for first in ("a,top", "<0.1,<0.2"):
        with pytest.raises(ValueError, match=r"row 2.*is not a number"):
            read(f"x,y / {first} / " + " / ".join(f"{'b' if 'a' in first else n},{n}.5" for n in range(5)))


def test_sizes_in_a_named_row_are_not_taken_for_units(read):
    with pytest.raises(ValueError, match=r"row 2.*'M' is not a number"):
        read("item,chest,waist / shirt,M,L / hat,3,5 / cap,4,6 / top,5,7")


def test_two_round_doses_above_fractions_are_a_header(read):
    assert list(read("drug,10,20 / aspirin,98.5,71.1 / placebo,99.2,88.3")[0]) == ["drug", "10", "20"]


def test_a_row_too_long_is_refused_without_a_header_too(read):
    with pytest.raises(ValueError, match="row 2 has more cells"):
        read("5.1,3.5,oak / 4,9,3.0,elm / 4.7,3.2,oak / 4.6,3.1,ash")


def test_arguments_overrule_the_layout(read):
    assert read("a,b / c,d", header_row=0)[0] == numbered(["a", "c"], ["b", "d"])
    assert read("7,5 / 1,2", header_row=1)[0] == {"7": [1], "5": [2]}
    assert read("a,n / u,1 / v,2 / w,3 / z,6", all_rows=True)[0]["n"] == [1, 2, 3, 6]
    assert read("a  b / c  d", separator="space")[0] == {"a": ["c"], "b": ["d"]}


@pytest.mark.parametrize(
    ("content", "first_column"),
    [
        ("brand,litres,price / Shell,40,1.81 / BP,35,1.79 / Esso,52,1.85 / Total,38,1.77", "Shell BP Esso Total"),
        ("brand,litres,price / Shell,40,1.81 / BP,35,1.79 / Esso,45,1.83 / Total,40,1.81", "Shell BP Esso Total"),
        ("brand,litres /  / Shell,40 /  / BP,35 /  / Total,38", "Shell BP Total"),
        ("player,goals / Ann,1 / Bob,2 / Cy,1 / Dee,4", "Ann Bob Cy Dee"),
        ("player,goals,caps / Ann,1,2 / Bob,2,2 / Cy,1,2 / Dee,4,6", "Ann Bob Cy Dee"),
        ("sample,ph,temp / S1,7.1,20 / S2,6.9,21 / S3,7.3,19 / S4,,", "S1 S2 S3 S4"),
        ("item,qty,price / #2_pencil,12,0.5 / #10_envelope,, / glue,3,1.5", "#2_pencil #10_envelope glue"),
        ("sex,smoker / male,smoker / female,nonsmoker", "male female"),
        ("name,smoker,vegan,driver / Al,smoker,vegan,driver / Bo,no,no,no", "Al Bo"),
        ("smoker,vegan / smoker,no / smoker,vegan / no,vegan", "smoker smoker no"),
        ("compound,0.5,5,50 / A,98.1,71.2,20.3 / B,99.0,88.4,61.7", "A B"),
        ("Compound,0.5,5,50 / A,10.1,51.2,90.3 / B,19.0,38.4,61.7", "A B"),
        ("Drug,1,10,100 / A,98,71,20 / B,99,88,61", "A B"),
        ("gene,0,24 / TP53,5,7 / MYC,2,9", "TP53 MYC"),
        ("x,x / a,b / c,d", "a c"),
    ],
)
def test_one_sign_sets_no_row_aside(values, content, first_column):
    columns = values(content.replace("_", " "))
    assert next(iter(columns.values())) == [cell.replace("_", " ") for cell in first_column.split()]


@pytest.mark.parametrize("header", ["well,nitrate,lead", ",nitrate,lead"])
@pytest.mark.parametrize("words", ["BDL,BDL", "BDL,ND"])
def test_words_in_the_first_row_are_like_any_others_among_numbers(values, header, words):
    content = f"{header} / W1,{words} / W2,3.1,0.02 / W3,2.7,0.05"
    with pytest.raises(ValueError, match="row 2, column 'nitrate': 'BDL' is not a number"):
        values(content)
    assert values(content, na=["BDL", "ND"])["nitrate"] == [None, 3.1, 2.7]


def test_a_hash_cuts_neither_a_cell_nor_a_name(values):
    assert values("# items,price / 3,1.5 / 4,2.5") == {"# items": [3, 4], "price": [1.5, 2.5]}
    assert values("# items,kind / few,x / many,y") == {"# items": ["few", "many"], "kind": ["x", "y"]}
    assert values("n,unit / 1,12 / 2,14 #B / 3,15", column_types={"unit": "category"})["unit"][1] == "14 #B"
    with pytest.raises(ValueError, match="'14 #B' is not a number"):
        values("n,unit / 1,12 / 2,14 #B / 3,15")


def test_spaces_separate_less_readily_in_a_file_that_is_called_csv(values):
    addresses = ["12 Elm St", "4 Oak Rd", "77 Ash Way"]
    assert values(" / ".join(["street address line", *addresses])) == {"street address line": addresses}
    assert values("name age / Ann 31 / Bo 45", "a.txt") == {"name": ["Ann", "Bo"], "age": [31, 45]}


def test_sums_of_many_rows_need_no_label(read):
    rows = " / ".join(f"shop {n},{n},{n * n}" for n in range(1, 13))
    columns, notes = read(f"shop,a,b / {rows} / Everyone,78,650")
    assert len(columns["a"]) == 12 and "totals" in notes
    columns, notes = read(f"shop,a,b / {rows} / Everyone,78,1")
    assert len(columns["a"]) == 13 and not notes
