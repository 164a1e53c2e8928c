"""Response types for an installation's attention report, shared by the service and the Python client."""

from typing import Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

Breakdown = Literal["hour", "day", "week", "month"]


class RegionAttention(BaseModel):
    """The totals of one screen region in one period."""

    id: str
    name: str
    slide: str | None
    x: float
    y: float
    width: float
    height: float
    current: bool = Field(description="False for a region that has since been removed.")
    visitors: int = Field(description="Visitors with at least one dwell on the region.")
    dwells: int
    dwell_ms: int
    mean_first_look_ms: int | None = Field(
        description="Mean time from a visitor's entry to their first dwell on the region."
    )
    dwell_low_ms: int | None = Field(description="`dwell_ms` without the time within the gaze error of the edge.")
    dwell_high_ms: int | None = Field(description="`dwell_ms` plus all other time within the gaze error of the region.")
    calibrated_dwell_ms: int = Field(description="The part of `dwell_ms` from calibrated visitors.")


class SlideAttention(BaseModel):
    """The totals of one slide in one period."""

    id: str
    name: str
    current: bool = Field(description="False for a slide that has since been removed.")
    exposure_ms: int = Field(description="The part of `camera_ms` in which the slide was showing.")
    watched_ms: int = Field(description="Gaze time on the screen while it was showing, summed over visitors.")


class DwellBin(BaseModel):
    """The watchers whose total watch time was at least `from_ms` and under `to_ms`."""

    from_ms: int
    to_ms: int | None
    watchers: int


class AttentionPeriod(BaseModel):
    """The totals of one period."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    from_: AwareDatetime = Field(alias="from")
    to: AwareDatetime = Field(description="The end of the period, exclusive.")
    camera_ms: int = Field(description="Time with a camera neither stalled nor frozen, summed over streams.")
    visitors: int
    watchers: int = Field(description="Visitors who looked at the exhibit for at least 1 s in total.")
    passers_by: int = Field(description="Visitors who did not.")
    watcher_ratio: float | None = Field(description="`watchers` over `watchers + passers_by`.")
    visitor_ms: int
    unread_ms: int = Field(description="The part of `visitor_ms` without a gaze estimate.")
    off_screen_ms: int = Field(description="The part of `visitor_ms` with the gaze off screen.")
    regions: list[RegionAttention]
    slides: list[SlideAttention]


class AttentionReply(AttentionPeriod):
    """An attention report: the totals of the whole range, a heat map and an optional breakdown."""

    format: Literal[1] = 1
    installation: str
    tz: str
    dwell_distribution: list[DwellBin]
    heat_ms: list[list[int]] = Field(description="Gaze time in each cell of the screen, in rows from the top.")
    slide_heat_ms: dict[str, list[list[int]]] = Field({}, description="Each slide's part of `heat_ms`, by its id.")
    periods: list[AttentionPeriod] = Field(description="Empty without `by`.")
