"""`onnxjit generate`."""

import sys
from time import perf_counter
from typing import Annotated, Any

import typer
from typer import Argument, Option

import onnxjit
from onnxjit.cli import options as o
from onnxjit.cli.terminal import printable, progress, say, to_json
from onnxjit.errors import OptionError


def _sampling(text: str) -> Any:
    return Option(help=text, show_default="the model's", rich_help_panel="Sampling")


def generate(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A decoder: its file, folder or hf:// address.")
    ],
    prompt: Annotated[str, Argument(metavar="PROMPT", help="A text, or - for standard input.")],
    chat: Annotated[
        bool | None,
        Option(
            "--chat/--raw",
            help="Answer the prompt as a message, or continue it as it is.",
            show_default="--chat, if there is a chat template",
        ),
    ] = None,
    system: Annotated[str | None, Option(help="A system message to start the chat.")] = None,
    tokenizer: Annotated[
        str | None, Option(help="Where tokenizer.json is.", show_default="beside the model")
    ] = None,
    max_tokens: Annotated[int, Option("--max-tokens", "-n", min=1, help="The most tokens.")] = 1024,
    stop: Annotated[list[str] | None, Option(help="End before this text.")] = None,
    temperature: Annotated[float | None, _sampling("0 is greedy.")] = None,
    top_k: Annotated[int | None, _sampling("Pick among so many tokens.")] = None,
    top_p: Annotated[float | None, _sampling("Pick within this share of the odds.")] = None,
    repetition_penalty: Annotated[float | None, _sampling("Above 1 discourages repeats.")] = None,
    seed: Annotated[
        int | None, Option(min=0, help="Makes a run repeatable.", rich_help_panel="Sampling")
    ] = None,
    threads: o.Threads = None,
    precision: o.Precision = None,
    as_json: o.AsJson = False,
) -> None:
    """Stream text from a language model."""
    if system is not None and chat is False:
        raise OptionError("--raw has no place for --system.", "leave one of them out.")
    text = sys.stdin.buffer.read().decode(errors="surrogateescape") if prompt == "-" else prompt
    with progress("Compiling") as update:
        loaded = onnxjit.LanguageModel(
            model, tokenizer=tokenizer, threads=threads, precision=precision
        )
        if chat is None:
            chat = loaded.has_chat_template or system is not None
        turns = {"system": system, "user": text}.items()
        messages = [{"role": role, "content": said} for role, said in turns if said is not None]
        update("Reading the prompt")
        start = perf_counter()
        stream = loaded.generate(
            messages if chat else text,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
            stop=stop,
        )
        first = next(stream)
        started = perf_counter()
        if as_json:
            update("Generating")
            stream.read()
    if not as_json:
        _show(first.text)
        for token in stream:
            _show(token.text)
    count, prompt_count = len(stream.ids), len(stream.prompt_ids)
    rate = (count - 1) / (perf_counter() - started)
    if as_json:
        result = {"text": stream.text, "ids": stream.ids, "finish_reason": stream.finish_reason}
        times = {"first_token_s": started - start, "tokens_per_s": rate}
        say(to_json(result | {"prompt_tokens": prompt_count} | times))
        return
    typer.echo()
    ending = "cut off at " if stream.finish_reason == "length" else ""
    say(
        f"[{prompt_count} tokens read in {started - start:.2f} s; "
        f"{ending}{count} tokens, at {rate:.1f} a second]",
        aside=True,
    )


def _show(text: str) -> None:
    """A terminal would obey control characters, so it gets them spelt out."""
    if sys.stdout.isatty():
        text = "".join(printable(c) if c not in "\n\t" and _is_control(c) else c for c in text)
    typer.echo(text, nl=False, color=True)


def _is_control(character: str) -> bool:
    return character < " " or "\x7f" <= character < "\xa0"
