from typing import Annotated

from typer import Argument

from nearkin.cli.options import Json, ModelFile


def remove(
    path: ModelFile,
    ids: Annotated[list[str], Argument(metavar="ID...", help="Ids, as explain shows them.")],
    json: Json = False,
) -> None:
    """Forget rows of a model file, by id.

    The rows are gone from the file afterwards. If any id is unknown, none is removed.

    \b
    Example:
      nearkin remove rent.nearkin F017 F204
    """
    from nearkin.cli.changes import changing, report_change
    from nearkin.cli.examples import typed_ids

    with changing(path) as model:
        wanted = typed_ids(list(dict.fromkeys(ids)), like=model.final.ids_)
        model.final.remove(wanted)
    report_change(path, model, "removed", wanted.tolist(), json)
