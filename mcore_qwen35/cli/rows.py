"""The options with which `plan` and `check` are told what the data is like."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from pydantic import ValidationError

from mcore_qwen35.errors import UserError
from mcore_qwen35.model.architecture.values import problem_of
from mcore_qwen35.trainer.config.schema import RunConfig

if TYPE_CHECKING:
    from mcore_qwen35.planner.costs.workload import Rows


def add_row_options(parser: ArgumentParser) -> None:
    parser.add_argument("--supervised", type=float, metavar="SHARE", help="of tokens that have a loss; default 1")
    parser.add_argument("--document-length", type=int, metavar="N", help="in a pack; default: the whole sequence")


def read_rows(arguments: Namespace, config: RunConfig, default: "Rows | None" = None) -> "Rows":
    """Returns `default`, with the values of any of those options that were given."""
    from mcore_qwen35.planner.costs.workload import Rows

    if arguments.document_length and not config.data.packing:
        raise UserError("--document-length describes packs, and data.packing is false. Remove one of the two.")
    values = (default or Rows()).model_dump()
    for name in Rows.model_fields:
        given = getattr(arguments, name)
        if given is not None:
            values[name] = given
    try:
        return Rows.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        option = "--" + str(first["loc"][0]).replace("_", "-")
        raise UserError(f"{option} is {first['input']}: {problem_of(first)}.") from None
