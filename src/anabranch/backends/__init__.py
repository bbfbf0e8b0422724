"""Back ends. Each takes a pure module: see `anabranch.backends.host` for what the executors share."""


def expect(backend: str, target: object) -> None:
    """Note that the graph of a target will soon run on this back end. A module is likely to have products."""
    if backend in ("auto", "native"):
        from anabranch.backends.native.build import link

        link.build_ahead(products=hasattr(type(target), "parameters"))
