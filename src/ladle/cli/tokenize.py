"""The `ladle tokenize` command, which makes token files ahead of training."""

import os
from contextlib import ExitStack
from typing import Any

import click

from ladle._extras import require
from ladle.cli import options, users_code
from ladle.cli.contents import Contents
from ladle.cli.output import Output, print_json
from ladle.packing.shards import joined_damage
from ladle.packing.tokenizing.converting import Converter
from ladle.packing.tokenizing.loading import load
from ladle.packing.tokenizing.tokenizer import as_tokenizer

_EXAMPLES = """\b
Examples:
  ladle tokenize 'corpus/*.parquet' --tokenizer openai-community/gpt2
  ladle tokenize chats.jsonl --tokenizer train:encode --field messages
  ladle tokenize s3://bucket/web --tokenizer tokenizer.json --token-dir s3://bucket/tokens --ray 64
"""


@click.command("tokenize", epilog=_EXAMPLES)
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--tokenizer",
    required=True,
    metavar="NAME",
    help="A name or folder for AutoTokenizer, a tokenizer.json, or MODULE:FUNCTION.",
)
@click.option("--field", metavar="NAME", help='The field of the text. By default it is "text".')
@click.option("--token-dir", metavar="FOLDER", help="A folder or URL that keeps the token files.")
@click.option(
    "--ray",
    "actors",
    type=options.COUNT,
    help="Tokenise in this many actors, on the Ray cluster that ray.init() finds.",
)
@options.reader_options
@options.as_json
def command(
    paths: tuple[str, ...],
    tokenizer: str,
    field: str | None,
    token_dir: str | None,
    actors: int | None,
    settings: tuple[tuple[str, Any], ...],
    as_json: bool,
) -> None:
    """Make the token files of a Pack ahead of training.

    PATH is a file, folder, glob or URL. A Pack with the same files, tokenizer, field and token_dir
    then starts at once. Copies of this command that share a --token-dir divide the work.
    """
    contents = Contents(paths, dict(settings))
    converter, workers = Converter(as_tokenizer(_tokenizer(tokenizer)), field), None
    with ExitStack() as stack:
        if actors is not None:
            ray = require("ray", "ray", "--ray")
            from ladle.ray import Actors

            if not ray.is_initialized():
                stack.enter_context(ray.init())
            workers = Actors(actors)
        loaded = load(contents.reader, converter, token_dir, workers=workers)
    tokens, documents, output = (
        sum(own.size for own in loaded.shards),
        len(contents.source),
        Output(),
    )
    damage = joined_damage(loaded.shards)
    damaged = sum(run.documents for run in damage)
    output.add("Documents", f"{documents:,}", contents.origin(), documents=documents)
    output.add("Damaged", f"{damaged:,}", damage[0].message if damage else "", damaged=damaged)
    output.add("Tokens", f"{tokens:,}", "without any eos that a Pack adds", tokens=tokens)
    made = f"{loaded.made:,} made now"
    output.add(
        "Token files", f"{loaded.stored:,}", made, token_files=loaded.stored, made=loaded.made
    )
    output.add("Kept in", loaded.folder, kept_in=loaded.folder)
    if as_json:
        print_json(output.facts)
    else:
        output.print_lines()


def _tokenizer(name: str) -> Any:
    if os.path.isfile(name) or name.endswith(".json"):
        tokenizers = require("tokenizers", "text", "--tokenizer")
        try:
            return tokenizers.Tokenizer.from_file(name)
        except Exception as error:  # The library raises no other kind.
            raise click.ClickException(
                f"{name} cannot be read as a tokenizer.json ({error}). Check the path."
            ) from error
    if ":" in name and not os.path.isdir(name):
        return users_code.find(name)
    # Unlike the Trainer, `AutoTokenizer` needs no recent release.
    transformers = require("transformers", "transformers", "--tokenizer", needed="4.0")
    return transformers.AutoTokenizer.from_pretrained(name)
