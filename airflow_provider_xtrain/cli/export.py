"""Write the weights of a Loop's checkpoint as safetensors, and print their folder. A failure leaves no files.

It fetches only the model's files, verified, and puts sharded tensors together. It needs
torch and safetensors. With --config, Transformers' from_pretrained loads the folder.

examples:
  xtrain export s3://ml/runs/lm.train model --config base/config.json
  xtrain export s3://ml/runs/lm.train ema --best --name ema
"""

import argparse
from pathlib import Path

from ..run.errors import InputError
from ..run.store import Access
from . import choosing, locations, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choosing.add_arguments(parser)
    parser.add_argument("target", metavar="DIR", help="a new or empty folder")
    parser.add_argument("--name", default="model", help="the model's name among the Loop's objects (default: model)")
    parser.add_argument("--config", metavar="FILE", help="the model's config.json, or a folder that holds it")
    output.add_json(parser)


def run(options: argparse.Namespace) -> int:
    access = Access(outage_timeout=60)
    uri = locations.locate(options.uri, "URI")
    is_loop_folder = access.open(uri).read("loop.json") is not None and not choosing.has_choice(options)
    if not is_loop_folder:
        uri = choosing.find(options, access).uri
    try:
        from ..loop import export_weights
    except ImportError as error:
        raise InputError(f"An export needs {error.name}. Install 'airflow-provider-xtrain[torch]'.") from None
    with output.working("Exporting"):
        folder = export_weights(uri, Path(options.target).expanduser().absolute(), options.name, options.config)
    if options.json:
        files = sorted(path.name for path in folder.iterdir())
        output.print_json({"checkpoint": uri, "folder": str(folder), "files": files})
    else:
        output.say(str(folder))
    return 0
