"""The user's choices for a comparison's tables and figures, validated before any image is stylized."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stylelab.analysis.plotting.insets import Region, validate_zoom_region
from stylelab.analysis.scoring import KEY_COLUMNS, MARGIN_SUFFIX
from stylelab.errors import SettingError
from stylelab.experiments.columns import Column

BASELINE_COLUMN = "baseline"
# By default, each axis of the plot uses the first of these roles that the scorer has.
CONTENT_ROLES = ("content_distance", "content_score", "lpips_alex", "content_loss", "cfsd")
STYLE_ROLES = (
    "style_loss",
    "style_score",
    "style_similarity",
    "csd_similarity",
    "histogram_distance",
    "colour_distance",
)


@dataclass(frozen=True)
class Layout:
    """What the tables and figures show. `compare` describes the last four attributes.

    Attributes:
        columns: The numeric columns.
        swept_settings: The names of the swept settings.
    """

    columns: Sequence[Column]
    swept_settings: Sequence[str] = ()
    baseline: str | None = None
    plot_axes: Sequence[str] | None = None
    zoom: Region | None = None
    latex_names: Mapping[str, str] = field(default_factory=dict)

    def validate(self, method_names: Mapping[str, str]) -> None:
        """Raise SettingError if an option is invalid. `method_names` maps each row's name to its method's."""
        labels = [column.label for column in self.columns]
        csv_headers = [*KEY_COLUMNS, *self.swept_settings, *labels, *(label + MARGIN_SUFFIX for label in labels)]
        if self.baseline is not None:
            csv_headers.append(BASELINE_COLUMN)
        if repeated_headers := [header for header in csv_headers if csv_headers.count(header) > 1]:
            raise SettingError(
                f"two columns would be named {repeated_headers[0]!r}; rename the custom metric or setting"
            )
        if self.baseline is not None and self.baseline not in method_names:
            raise SettingError(f"baseline must be one of the rows {_quote(list(method_names))}, not {self.baseline!r}")
        if self.baseline is not None and len(method_names) == 1:
            raise SettingError(f"baseline={self.baseline!r} needs a second row to compare with")
        if self.zoom is not None:
            validate_zoom_region(self.zoom)
        self.select_axes(self.plot_axes)
        known_names = list(dict.fromkeys([*method_names.values(), *self.swept_settings, *self._roles]))
        for name in self.latex_names:
            if name not in known_names and name not in labels:
                raise SettingError(f"a name that LaTeX replaces must be one of {_quote(known_names)}, not {name!r}")

    def select_axes(self, axes: Sequence[str] | None) -> tuple[str, str] | None:
        """Return the plot's x axis, a column's label or a swept setting, and its y axis, a column's label.

        Args:
            axes: The two names, where a role may replace a label. By default, a content and a style metric, or else
                the first swept setting and the first column. Without those, the return value is None.

        Raises:
            SettingError: If `axes` does not name two such axes.
        """
        if axes is None:
            return self._select_default_axes()
        if isinstance(axes, str) or len(axes) != 2:
            raise SettingError(f"the plot's axes must be two names, x and y, not {axes!r}")
        x_name, y_name = axes
        labels = {name: column.label for column in self.columns for name in (column.role, column.label)}
        if x_name not in (*labels, *self.swept_settings):
            choices = _quote([*self._roles, *self.swept_settings])
            raise SettingError(f"the plot's x axis must be one of {choices}, not {x_name!r}")
        if y_name not in labels:
            raise SettingError(f"the plot's y axis must be one of {_quote(self._roles)}, not {y_name!r}")
        return x_name if x_name in self.swept_settings else labels[x_name], labels[y_name]

    @property
    def _roles(self) -> list[str]:
        return [column.role for column in self.columns]

    def _select_default_axes(self) -> tuple[str, str] | None:
        built_in_labels = {column.role: column.label for column in self.columns if column.better}
        x = next((built_in_labels[role] for role in CONTENT_ROLES if role in built_in_labels), None)
        y = next((built_in_labels[role] for role in STYLE_ROLES if role in built_in_labels), None)
        if x and y:
            return x, y
        return (self.swept_settings[0], self.columns[0].label) if self.swept_settings else None


def _quote(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
