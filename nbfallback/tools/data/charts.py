"""Drawing a query's result on matplotlib's axes."""

from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from nbfallback.errors import ToolError
from nbfallback.text import clip, first_few

if TYPE_CHECKING:
    from pandas import DataFrame, Series

Kind = Literal["bar", "line", "scatter", "hist", "box"]
FIGURE = {"figsize": (6.4, 3.8), "dpi": 100, "layout": "constrained"}
MOST_GROUPS = 20
MOST_LABELS = 100


class Chart(NamedTuple):
    kind: Kind
    x: str
    y: str | None = None
    color: str | None = None
    title: str | None = None

    def draw(self, frame: "DataFrame", axes: Any) -> None:
        points = self._points(frame)
        groups = [(None, points)]
        if self.color:
            _require_few(points["color"], self.color, MOST_GROUPS)
            groups = list(points.groupby("color", sort=False))  # type: ignore[arg-type]
        drawn = _DRAW[self.kind](axes, points, [group for _, group in groups])
        if self.color:
            axes.legend(drawn, [name for name, _ in groups], title=_label(self.color))
        axes.set(xlabel=_label(self.x), ylabel="rows" if self.kind == "hist" else _label(self.y))
        axes.set_title(_label(self.title or "", 100))
        axes.spines[["top", "right"]].set_visible(False)
        if sum(len(label.get_text()) + 2 for label in axes.get_xticklabels()) > 70:
            axes.figure.autofmt_xdate(rotation=40)

    def _points(self, frame: "DataFrame") -> "DataFrame":
        """The columns `x`, `y` and `color`, of the rows that have a value to draw."""
        from pandas import DataFrame

        if self.kind != "hist" and not self.y:
            raise ToolError(f"A {self.kind} chart needs y.")
        if self.kind == "box" and self.color:
            raise ToolError("A box chart takes no color. It draws a box for each value of x.")
        wanted = {"x": self.x, "y": None if self.kind == "hist" else self.y, "color": self.color}
        points = DataFrame({role: _column(frame, name) for role, name in wanted.items() if name})
        measure = "x" if self.kind == "hist" else "y"
        if points[measure].dtype.kind not in "iufb":
            raise ToolError(f"{measure} must be a column of numbers, and {wanted[measure]!r} is not.")
        points[measure] = points[measure].astype(float)
        if self.color:
            points["color"] = _labels(points["color"])
        if self.kind in ("bar", "box") or points["x"].dtype.kind not in "iufM":
            points["x"] = _labels(points["x"])
            _require_few(points["x"], self.x, MOST_LABELS)
        points = points[points[measure].abs() < float("inf")].dropna()
        if points.empty:
            raise ToolError("The query gives no row with values to draw.")
        return points


def _column(frame: "DataFrame", name: str) -> "Series[Any]":
    for column in frame.columns:
        if column.lower() in (name.lower(), name.strip('"').lower()):
            return frame[column]
    raise ToolError(f"The query gives no column {name!r}. Its columns are {first_few(list(frame.columns), 20)}.")


def _label(value: object, limit: int = 40) -> str:
    """Between two dollar signs, matplotlib would read a formula."""
    return clip(str(value), limit).replace("$", r"\$")


def _labels(column: "Series[Any]") -> "Series[Any]":
    return column.astype("string").fillna("NULL").astype(object).map(lambda text: text.replace("$", r"\$"))


def _require_few(labels: "Series[Any]", name: str, most: int) -> None:
    if labels.nunique() > most:
        raise ToolError(f"{name!r} has over {most} different values, which is too many to label. Group them.")


def _bars(axes: Any, points: "DataFrame", groups: list["DataFrame"]) -> list[Any]:
    if any(group["x"].duplicated().any() for group in groups):
        raise ToolError("A bar chart needs one row for each bar. Use GROUP BY.")
    places = {label: at for at, label in enumerate(points["x"].unique())}
    axes.set_xticks(range(len(places)), [clip(label, 40) for label in places])
    width = 0.8 / len(groups)
    return [
        axes.bar(group["x"].map(places) - 0.4 + width * (at + 0.5), group["y"], width)
        for at, group in enumerate(groups)
    ]


def _lines(axes: Any, points: "DataFrame", groups: list["DataFrame"]) -> list[Any]:
    if points["x"].dtype.kind in "iufM":
        groups = [group.sort_values("x", kind="stable") for group in groups]
    return [axes.plot(group["x"], group["y"], marker="o" if len(group) < 30 else None)[0] for group in groups]


def _dots(axes: Any, points: "DataFrame", groups: list["DataFrame"]) -> list[Any]:
    return [axes.scatter(group["x"], group["y"], s=14, alpha=0.7, linewidths=0) for group in groups]


def _histogram(axes: Any, points: "DataFrame", groups: list["DataFrame"]) -> list[Any]:
    span = points["x"].min(), points["x"].max()
    return [axes.hist(group["x"], bins=30, range=span, alpha=0.6 if len(groups) > 1 else 1)[2] for group in groups]


def _boxes(axes: Any, points: "DataFrame", groups: list["DataFrame"]) -> list[Any]:
    boxes = dict(list(points.groupby("x", sort=False)["y"]))
    axes.boxplot(list(boxes.values()))
    axes.set_xticks(range(1, len(boxes) + 1), [clip(str(label), 40) for label in boxes])
    return []


_DRAW = {"bar": _bars, "line": _lines, "scatter": _dots, "hist": _histogram, "box": _boxes}
