from nearkin.cli import terminal
from nearkin.cli.options import ModelFile


def refit(path: ModelFile) -> None:
    """Fit a model file again on the rows that it now holds.

    It renews the scales, weights and calibration of a model made with --method auto, after many rows have been added
    or removed. Ids and column types are kept.

    \b
    Example:
      nearkin refit rent.nearkin
    """
    from nearkin.cli.changes import changing

    with changing(path) as model:
        model.require("refit", "be fitted again from its own rows")
        with terminal.progress("Fitting"):
            model.final.refit()
    terminal.say(f"Fitted {path} again, on {terminal.counted(len(model.final.ids_))}.")
