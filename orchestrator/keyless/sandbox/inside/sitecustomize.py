"""Runs as each Python in a sandbox starts, so that libraries with roots of their own trust its gateway too."""

import os
import sys

_AUTHORITY, _BUNDLE = "/etc/keyless/ca.pem", "/etc/keyless/ca-bundle.pem"
_FEWEST_ROOTS = 10  # a file with fewer is a choice of whom to trust, and stays so


def _mend_ssl(ssl: "Any") -> None:
    load = ssl.SSLContext.load_verify_locations

    def load_verify_locations(self: "Any", *args: object, **kwargs: object) -> None:
        load(self, *args, **kwargs)
        if self.cert_store_stats()["x509"] >= _FEWEST_ROOTS:
            load(self, _AUTHORITY)

    ssl.SSLContext.load_verify_locations = load_verify_locations


def _mend_certifi(certifi: "Any") -> None:
    def contents() -> str:
        with open(_BUNDLE, encoding="utf-8") as file:
            return file.read()

    certifi.where, certifi.contents = lambda: _BUNDLE, contents


class KeylessFinder:
    """It imports nothing until a program does."""

    def find_spec(self, name: str, path: "Any" = None, target: object = None) -> "Any":
        mend = {"ssl": _mend_ssl, "certifi": _mend_certifi}.get(name)
        if not mend:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)  # type: Any
        if spec and type(spec.loader).__name__ == "SourceFileLoader":
            run = spec.loader.exec_module

            def exec_module(module: object) -> None:
                run(module)
                mend(module)

            spec.loader.exec_module = exec_module
            return spec
        return None


def _run_the_one_that_this_hides() -> None:
    from importlib.machinery import PathFinder

    places = [os.path.abspath(each) for each in sys.path]
    here = os.path.dirname(os.path.abspath(__file__))
    later = [each for each in places[places.index(here) :] if each != here] if here in places else []
    spec = PathFinder.find_spec(__name__, later)  # type: Any
    if spec and spec.origin:
        globals()["__file__"] = spec.origin
        spec.loader.exec_module(sys.modules[__name__])


TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

if not any(type(each).__name__ == "KeylessFinder" for each in sys.meta_path):
    sys.meta_path.insert(0, KeylessFinder())
_run_the_one_that_this_hides()
