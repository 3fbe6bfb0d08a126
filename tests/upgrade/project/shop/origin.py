import sys


def tell_origin():
    """Of every module, since an editable install would supply any that the release lacks."""
    files = [module.__file__ for name, module in list(sys.modules.items()) if name.split(".")[0] == "flu_django"]
    print("Imported from", sorted({file.rpartition("/flu_django/")[0] for file in files}), flush=True)
