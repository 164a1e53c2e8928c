"""Response types for listing installations and running their exhibits."""

from pydantic import AwareDatetime, BaseModel, Field

from gazeserve.schemas.records import ScreenRegion, SessionMode, Slide


class InstallationSummary(BaseModel):
    """One entry of the list of installations."""

    name: str
    live: bool = Field(description="Whether a camera is streaming into the installation's totals.")
    last_streamed_at: AwareDatetime | None = Field(description="When one last did. Null if none ever has.")
    stopped: bool


class InstallationsResponse(BaseModel):
    """All installations, sorted by name."""

    installations: list[InstallationSummary]


class Link(BaseModel):
    """A session of an installation. The store does not hold the session's id, so it cannot be listed."""

    id: str = Field(description="Identifies the link for revoking it. It gives no access to the session.")
    mode: SessionMode
    created_at: AwareDatetime


class LinksResponse(BaseModel):
    """An installation's unexpired sessions, oldest first."""

    links: list[Link]


class ExhibitResponse(BaseModel):
    """The part of an installation that its sessions may read without the API key."""

    name: str
    regions: list[ScreenRegion]
    slides: list[Slide]
    slide: str | None = Field(description="The id of the slide that this session is showing. Null without slides.")
    stopped: bool
    pursuit_cue: bool
    etag: str = Field(description="Changes whenever the installation is edited.")
