from nearkin.cli.options import Json, ModelFile


def info(path: ModelFile, json: Json = False) -> None:
    """Describe a model file: its rows, columns and settings.

    \b
    Example:
      nearkin info rent.nearkin --json
    """
    from nearkin.cli.description import as_text, describe
    from nearkin.cli.model import Model
    from nearkin.cli.output import write_json, write_out

    facts = describe(Model.load(path)) | {"bytes": path.stat().st_size}
    if json:
        write_json(facts)
    else:
        write_out(as_text(facts))
