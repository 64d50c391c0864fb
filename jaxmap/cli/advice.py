"""The library's advice, in the words of the command line."""

_FLAGS = {
    "have fit_many drop such rows with missing='drop'": "drop such rows with --missing drop",
    "coordinates='unconstrained'": "--coordinates unconstrained",
    "pass max_compiles=": "pass --max-compiles ",
    "rows=['x', 'y']": "--rows x,y",
    "prior=False": "--no-prior",
    "dayfirst=True": "--dayfirst",
    "dayfirst=False": "--monthfirst",
    "decimal='": "--decimal '",
    "encoding='": "--encoding '",
}


def with_flags(message: str) -> str:
    for keyword, flag in _FLAGS.items():
        message = message.replace(keyword, flag)
    return message
