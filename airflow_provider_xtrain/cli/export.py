"""Write the weights of a Loop's checkpoint as safetensors, and print their folder. A failure leaves no files.

It fetches only the model's files, verified, and puts sharded tensors together. It needs
torch and safetensors. With --config, Transformers' from_pretrained loads the folder.

examples:
  xtrain export s3://ml/runs/lm.train model --config base/config.json
  xtrain export s3://ml/runs/lm.train ema --best --name ema
"""

import argparse
from pathlib import Path

from ..run.arguments.location import locate
from ..run.errors import InputError
from . import choosing, locations, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choosing.add_arguments(parser)
    parser.add_argument("target", metavar="DIR", help="a new or empty folder")
    parser.add_argument("--name", default="model", help="the model's name among the Loop's objects (default: model)")
    parser.add_argument("--config", metavar="FILE", help="the model's config.json, or a folder that holds it")
    output.add_json(parser)


def run(options: argparse.Namespace) -> int:
    uri = locate(options.uri, "URI")
    if choosing.has_choice(options) or locations.ACCESS.open(uri).read("loop.json") is None:
        uri = choosing.find(options).uri
    try:
        from ..loop import export_weights
    except ImportError as error:
        raise InputError(f"An export needs {error.name}. Install 'airflow-provider-xtrain[torch]'.") from None
    with output.working("Exporting"):
        folder = export_weights(uri, Path(options.target).expanduser().absolute(), options.name, options.config)
    files = sorted(path.name for path in folder.iterdir())
    output.answer(options.json, {"checkpoint": uri, "folder": str(folder), "files": files}, str(folder))
    return 0
