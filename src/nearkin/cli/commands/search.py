from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nearkin.cli.options import Destination


def search(
    stored: Annotated[Path, Argument(metavar="STORED", help="Vectors in a .npy, .fvecs, .bvecs or Parquet file.")],
    queries: Annotated[Path, Argument(metavar="QUERIES", help="The vectors to look for, in any of those formats.")],
    destination: Destination,
    k: Annotated[int, Option("-k", min=1, metavar="N", help="How many rows to list for each query.")] = 10,
    metric: Annotated[
        str, Option(metavar="NAME", help="Such as euclidean, cosine or inner_product (minus the product).")
    ] = "euclidean",
    recall: Annotated[
        float | None, Option(metavar="SHARE", help="Find only this share of the nearest rows, such as 0.95, sooner.")
    ] = None,
    where: Annotated[
        list[str] | None, Option(metavar="COL=VALUE", help="A condition that stored rows must meet; also >= and <=.")
    ] = None,
    id_column: Annotated[
        str | None, Option("--id", metavar="COL", help="The column that names the rows; by default, one called id.")
    ] = None,
    column: Annotated[str | None, Option(metavar="COL", help="The column of vectors, if there are several.")] = None,
) -> None:
    """Find the stored vectors nearest to each query.

    Writes query, rank, id and distance. Without a column of ids, queries and rows are counted from 0.

    \b
    Example:
      nearkin search articles.parquet questions.npy --metric cosine --where language=en
    """
    from nearkin.cli.cases import terms
    from nearkin.cli.output import check_destination, emit
    from nearkin.cli.vectors import nearest_vectors, read_named_vectors

    check_destination(destination, [stored, queries])
    conditions = terms("--where", where or [])
    rows = read_named_vectors(stored, column, id_column, must_have_ids=True)
    asked = read_named_vectors(queries, column, id_column, must_have_ids=False)
    emit(nearest_vectors(rows, asked, conditions, k, metric, recall), destination, "Searching")
