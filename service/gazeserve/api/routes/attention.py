"""The route for an installation's attention report."""

import asyncio
import time
from datetime import UTC, tzinfo
from itertools import islice
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field, model_validator

from gazeserve.api.content_negotiation import negotiate_media_type
from gazeserve.api.dependencies import get_runtime
from gazeserve.api.routes.installations import InstallationNameParameter
from gazeserve.attention.buckets import BUCKET_DURATION_S, BucketHeader
from gazeserve.attention.dates import extract_timezone, iter_period_edges, parse_bucket_range, parse_timezone
from gazeserve.attention.query import aggregate_buckets, read_header
from gazeserve.attention.report import MAX_ROWS, AttentionReport, check_row_limit
from gazeserve.schemas.attention import AttentionReply, Breakdown
from gazeserve.sessions.artwork import read_image

router = APIRouter(prefix="/v1/installations", tags=["installations"])

MEDIA_TYPES = {"json": "application/json", "csv": "text/csv", "png": "image/png"}
QueryText = Annotated[str, Field(max_length=64)]


class AttentionQuery(BaseModel):
    """The time range, time zone, breakdown and format of an attention report."""

    start: QueryText | None = Field(None, alias="from", description="A date or a time. Default: the earliest data.")
    end: QueryText | None = Field(None, alias="to", description="A time, or a date (inclusive). Default: now.")
    tz: QueryText | None = Field(
        None, description="A time zone such as Europe/Paris or +05:30. Default: the offset in the range, or UTC."
    )
    by: Breakdown | None = Field(None, description="Adds the totals of each hour, day, week or month.")
    format: Literal["json", "csv", "png"] | None = Field(None, description="Default: from `Accept`, or JSON.")
    slide: QueryText | None = Field(None, description="For a PNG: the slide whose gaze, image and regions it shows.")

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_parameters(cls, query: dict[str, str]) -> dict[str, str]:
        return {name: value for name, value in query.items() if value}


@router.get(
    "/{name}/attention",
    response_model=AttentionReply,
    responses={200: {"content": {"text/csv": {"schema": {"type": "string"}}, "image/png": {}}}},
)
async def get_attention_report(
    request: Request, name: InstallationNameParameter, query: Annotated[AttentionQuery, Query()]
) -> Response:
    """Return visitors and dwell time per region, and a heat map. The range is widened to whole quarter hours."""
    runtime = get_runtime(request)
    accept_header = MEDIA_TYPES[query.format] if query.format else request.headers.get("accept", "")
    media_type = negotiate_media_type(accept_header, list(MEDIA_TYPES.values()))
    breakdown = None if media_type == "image/png" else query.by
    await runtime.attention_writer.flush()
    installation, header = await read_header(runtime.store, name)
    runtime.attention_writer.check_stored(installation)
    item_count = len(installation.regions) + len(installation.slides)
    timezone, edges = await asyncio.to_thread(_compute_periods, query, breakdown, header, item_count)
    aggregate = await aggregate_buckets(runtime.store, name, edges)
    report = AttentionReport(aggregate, edges, timezone, include_periods=breakdown is not None)
    if media_type == "image/png":
        slide = report.select_slide(query.slide)
        artwork = await read_image(runtime.store, name, slide.id) if slide and slide.image else None
        content = await asyncio.to_thread(report.to_png, slide, artwork)
    else:
        content = await asyncio.to_thread(report.to_csv if media_type == "text/csv" else report.to_json)
    return Response(content, media_type=media_type, headers={"Vary": "Accept", "Cache-Control": "no-store"})


def _compute_periods(
    query: AttentionQuery, breakdown: Breakdown | None, header: BucketHeader, item_count: int
) -> tuple[tzinfo, list[int]]:
    """Return the report's time zone, and the edges of its periods as bucket indices."""
    if query.tz:
        timezone = parse_timezone(query.tz)
    else:
        timezone = extract_timezone(query.start) or extract_timezone(query.end) or UTC
    start_bucket, end_bucket = parse_bucket_range(query.start, query.end, timezone)
    current_bucket = int(time.time() // BUCKET_DURATION_S)
    if end_bucket is None:
        end_bucket = max(current_bucket + 1, (header.open_bucket_index or 0) + 1, start_bucket or 0)
    if start_bucket is None:
        first_bucket = current_bucket if header.first_bucket_index is None else header.first_bucket_index
        start_bucket = min(first_bucket, end_bucket)
    max_edge_count = MAX_ROWS // (item_count + 1) + 2  # one period past the row limit, enough to detect it
    edges = list(islice(iter_period_edges(start_bucket, end_bucket, breakdown, timezone), max_edge_count))
    check_row_limit(len(edges) - 1, item_count)
    return timezone, edges
