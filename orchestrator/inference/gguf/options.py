"""The arguments of a GGUF export, which are checked before any heavy library loads."""

from orchestrator.inference.model_source import ModelSource
from workers.errors import InputError

TYPES = ("f16", "q8_0", "q4_k_m")
DEFAULT_ROWS = 100


def check_gguf_options(
    gguf: str | None, dtype: str | None, llama_cpp: object, data: object, rows: int | None
) -> str | None:
    """Returns the type in lower case, or None if this is another kind of export."""
    if gguf is None:
        options = {"--llama-cpp": llama_cpp, "--data": data, "--rows": rows}
        if given := [name for name, value in options.items() if value is not None]:
            raise InputError(f"{given[0]} is for a GGUF export. Add --gguf q8_0, or remove it.")
        return None
    if not (isinstance(gguf, str) and gguf.lower() in TYPES):
        raise InputError(f'--gguf is "{gguf}". Use one of {", ".join(TYPES)}.')
    if dtype is not None:
        raise InputError(f"--gguf {gguf} sets the weights' type itself. Remove --dtype.")
    if rows is not None and not (type(rows) is int and rows >= 0):
        raise InputError(f"rows is {rows!r}. Give a whole number, or 0 to ask the file nothing.")
    if rows == 0 and data is not None:
        raise InputError("--rows 0 asks the file nothing, so --data would not be read. Remove one of them.")
    return gguf.lower()


def refuse_images(source: ModelSource) -> None:
    if source.vision:
        raise InputError(
            f"{source.name} takes images, and --gguf writes only a language model, which could not see them. "
            "Export with --merge, and run llama.cpp's converter on that twice, with and without --mmproj."
        )
