"""An approximate search among sparse rows, whose cost for a query does not grow with the number of rows."""

from nearkin._arrays import AnyArray, IntArray
from nearkin._compiled.jit import compiled

# These are the three arrays of a CSR or CSC matrix: where each list starts, its members, and their values.
Lists = tuple[IntArray, AnyArray, AnyArray]


@compiled()
def best_by_rare_terms(
    queries: Lists, postings: Lists, sums: AnyArray, visited: AnyArray, best: AnyArray, found: IntArray
) -> None:
    """Put into ``found`` the rows that have the largest products with each query, best first.

    A query's terms come rarest first, and it stops when their postings no longer fit into ``visited``. All values are
    positive. ``sums`` has a zero for each stored row, and ``best`` has room for the products of one query's rows.
    """
    query_starts, terms, query_values = queries
    posting_starts, rows, row_values = postings
    for query in range(len(found)):
        visits = 0
        for entry in range(query_starts[query], query_starts[query + 1]):
            start, stop = posting_starts[terms[entry]], posting_starts[terms[entry] + 1]
            if visits + stop - start > len(visited):
                break
            for posting in range(start, stop):
                sums[rows[posting]] += query_values[entry] * row_values[posting]
                visited[visits] = rows[posting]
                visits += 1

        best[:] = 0
        for row in visited[:visits]:
            # Clearing the sum readies it for the next query, and makes a second visit to this row count for nothing.
            product = sums[row]
            sums[row] = 0
            place = len(best) - 1
            if product > best[place]:
                while place > 0 and product > best[place - 1]:
                    best[place], found[query, place] = best[place - 1], found[query, place - 1]
                    place -= 1
                best[place], found[query, place] = product, row
