"""What a scratch kernel does so that the same code on the same data prints the same text."""

import random
from collections.abc import Iterator
from functools import partialmethod
from hashlib import sha256
from typing import Any


def seed() -> None:
    import numpy

    random.seed(0)
    numpy.random.seed(0)
    make, seeds = numpy.random.default_rng, numpy.random.SeedSequence(0)
    vars(numpy.random)["default_rng"] = lambda seed=None: make(seeds.spawn(1)[0] if seed is None else seed)


def _prepare_pandas(pandas: Any) -> None:
    """Otherwise the terminal's width would decide which columns are printed."""
    pandas.set_option("display.max_columns", 100, "display.width", 200)


def _prepare_polars(polars: Any) -> None:
    """Whatever its seed, polars gives groups in another order in each process."""
    polars.set_random_seed(0)
    polars.Config(tbl_cols=100, tbl_width_chars=200)
    for kind in (polars.DataFrame, polars.LazyFrame, polars.Series, polars.Expr):
        for name in {"group_by", "unique"}.intersection(dir(kind)):
            setattr(kind, name, partialmethod(getattr(kind, name), maintain_order=True))
    count = polars.Series.value_counts

    def value_counts(series: Any, *, sort: bool = False, **options: Any) -> Any:
        counts = count(series, **options)
        values, numbers = counts.columns
        return counts.sort([numbers, values], descending=[True, False]) if sort else counts.sort(values)

    polars.Series.value_counts = value_counts


def _prepare_duckdb(duckdb: Any) -> None:
    duckdb.execute("SET threads = 1")


LIBRARIES = {"pandas": _prepare_pandas, "polars": _prepare_polars, "duckdb": _prepare_duckdb}


def figure_digest(figure: Any) -> str:
    """Of what a matplotlib figure shows. Unlike its pixels, that does not depend on fonts or on the version."""
    import numpy

    hashed = sha256()
    for axes in figure.axes:
        for numbers in _numbers_in(axes):
            # Single precision hides differences in the last digits, which nobody could see.
            with numpy.errstate(over="ignore"):
                hashed.update(numpy.ma.asarray(numbers, dtype="float32").filled(numpy.nan).tobytes())
        hashed.update(ascii(list(_words_in(axes))).encode())
    hashed.update(ascii([text.get_text() for text in figure.texts]).encode())
    return hashed.hexdigest()[:16]


def _numbers_in(axes: Any) -> Iterator[Any]:
    for line in axes.lines:
        yield line.get_xydata()
    for patch in axes.patches:
        yield patch.get_patch_transform().transform(patch.get_path().vertices)
    for image in axes.images:
        yield image.get_array()
    for collection in axes.collections:
        yield collection.get_offsets()
        yield collection.get_sizes() if hasattr(collection, "get_sizes") else ()
        if collection.get_array() is not None:
            yield collection.get_array()
        else:
            yield collection.get_facecolor()
            yield from (path.vertices for path in collection.get_paths())


def _words_in(axes: Any) -> Iterator[str]:
    from matplotlib.category import StrCategoryLocator
    from matplotlib.ticker import FixedLocator

    texts = [axes.title, axes.xaxis.label, axes.yaxis.label, *axes.texts]
    if legend := axes.get_legend():
        texts += legend.get_texts()
    for axis in (axes.xaxis, axes.yaxis):
        # Other ticks are placed by the room that their font leaves.
        if isinstance(axis.get_major_locator(), FixedLocator | StrCategoryLocator):
            texts += axis.get_ticklabels()
    return (text.get_text() for text in texts)
